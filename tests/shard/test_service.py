from types import SimpleNamespace

from phalanx.internal import shard_pb2 as pb
from phalanx_shard.sampling.grammar import Grammars
from phalanx_shard.service import ShardService


def test_a_restarting_shard_neither_holds_up_nor_refuses_a_grammar():
    service, request = ShardService(2, pb.JoinReply()), pb.PrepareGrammarRequest(grammar='start: "a"')
    assert service.PrepareGrammar(request, None).error == ""
    runner = SimpleNamespace(grammars=Grammars(pb.Open()), open=lambda _: None, overlaps_steps=False)
    service.loaded.set_result(SimpleNamespace(runner=runner, claim_thread=lambda: None))
    assert service.PrepareGrammar(request, None).error == ""
    list(service.Run([pb.Command(open=pb.Open())], None))
    assert "not supported" in service.PrepareGrammar(request, None).error
