from vlm_demo.documents.search.matcher import Matcher


def finished(steps):
    """What a generator of progress returns."""
    while True:
        try:
            next(steps)
        except StopIteration as end:
            return end.value


def ranked(index, question, matcher=None):
    return finished(index.rank(question, matcher or Matcher()))
