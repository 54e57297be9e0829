SCRIPT = ["Drink some water."]
