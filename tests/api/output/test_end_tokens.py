import json

from tests.support.models.tokenizer import write_tokenizer
from tests.support.scripted import scripted_server


def test_the_end_token_of_a_tokenizer_given_by_flag_ends_a_turn_too(chat_folder, tmp_path):
    end = write_tokenizer(tmp_path).token_to_id("<|vision_end|>")
    (tmp_path / "tokenizer_config.json").write_text(json.dumps({"eos_token": "<|vision_end|>"}))
    with scripted_server(chat_folder, tokenizer=str(tmp_path)) as api:
        api.ok("/v1/completions", prompt="Hi")
        assert {api.engine.end, end} <= set(api.engine.request.sampling.stop_token_ids)
