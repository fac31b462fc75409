from crewgraph import tool


@tool(read_only=True)
def count_words(text: str) -> int:
    """Count the words in a text."""
    return len(text.split())
