SCRIPT = ["A short answer."]
