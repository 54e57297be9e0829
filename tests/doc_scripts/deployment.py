SCRIPT = ["It left our warehouse today."]
