import pytest


@pytest.fixture(scope="session")
def roomy_model(tmp_path_factory):
    """The folder of a tiny chat model whose context has room for schemas."""
    import tiny

    return tiny.save(tmp_path_factory.mktemp("roomy"), max_position_embeddings=2048)
