from unittest.mock import Mock

import pytest

from tandem.engine import remote_node
from tandem.errors import TandemError
from tandem.host.cluster import Shutdown, StartWorkers
from tandem.placement.prepare import prepare
from tandem.settings import EngineSettings
from tests.support.models.dflash import write_dflash


def test_a_node_loads_its_own_copy_of_the_draft_model(plain, tmp_path, monkeypatch):
    masters, own = (str(write_dflash(tmp_path / name, plain)) for name in ("master", "node"))
    deployment = prepare(EngineSettings(str(plain), devices=("cpu",), draft_model=masters))
    spawn = Mock(return_value=[])
    monkeypatch.setattr(remote_node, "spawn_local_workers", spawn)
    monkeypatch.setattr(remote_node.cluster, "interface_variables", lambda address: {})

    def run(**flags):
        wire = Mock(receive=Mock(side_effect=[StartWorkers(deployment, "secret"), Shutdown()]))
        wire.connection.getsockname.return_value = ("127.0.0.1", 0)
        monkeypatch.setattr(remote_node, "_connect", lambda settings: wire)
        return remote_node.run_node(EngineSettings(str(plain), devices=("cpu",), nnodes=2, node_rank=1, **flags))

    assert run(draft_model=own) == 0
    assert spawn.call_args.args[0].draft_folder == own
    with pytest.raises(TandemError, match="Give this node --draft-model too"):
        run()
