from tests.endpoint import calls

SCRIPT = [calls("refund", order="7", amount=250), "Your 250 euros are on their way."]
