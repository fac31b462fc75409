"""Documents that agents can search and cite, and memory that lasts across sessions. Both are tools and middleware."""

from crewgraph.errors import needs_extra

with needs_extra("knowledge and memory", "knowledge"):
    from crewgraph.knowledge.base import Changes, Hit, Knowledge
    from crewgraph.knowledge.embedding import Embedder
    from crewgraph.knowledge.memory import Memory
    from crewgraph.knowledge.semantic_cache import SemanticCache

__all__ = ["Changes", "Embedder", "Hit", "Knowledge", "Memory", "SemanticCache"]
