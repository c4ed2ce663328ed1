import pytest
from click.testing import CliRunner

from phalanx_launcher.commands import cli


@pytest.fixture
def gathered(monkeypatch):
    """What a command line comes to, or click's error."""

    def gathered(*arguments, command="serve", **environment):
        seen = []
        monkeypatch.setattr(cli, "_launch", lambda command, gathered: seen.append(gathered))
        result = CliRunner().invoke(cli.main, [command, *map(str, arguments)], env=environment, catch_exceptions=False)
        return seen[0] if seen else result.output

    return gathered
