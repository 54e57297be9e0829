from tests.endpoint import calls

SCRIPT = [calls("buyer", message="Order a pump seal"), calls("order_part"), "Ordered.", "A seal is on its way."]
