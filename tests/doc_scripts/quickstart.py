from tests.doc_scripts.readme import SCRIPT

__all__ = ["SCRIPT"]
