from tests.endpoint import Raw, calls

SCRIPT = [calls("publish"), "It has 48 pages.", Raw(402, "No credit"), "Rovers Win Again"]
