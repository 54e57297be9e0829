from tests.endpoint import calls

SCRIPT = [calls("convert_time", source_timezone="UTC", time="12:00", target_timezone="Asia/Tokyo"), "It is 21:00."]
