from tests.endpoint import calls

SCRIPT = [calls("find_books", author="Jansson"), "Two books.", calls("lend_book", title="Fair Play"), "Enjoy it."]
