SCRIPT = ["Hello."]
