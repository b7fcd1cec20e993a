"""What the data stages are measured against. Each prints its tokens and the CPU seconds of its own work as JSON."""

import json
import os
import sys
import tempfile
from itertools import islice
from pathlib import Path

import orjson


def cpu_seconds() -> float:
    """Counts this process and its children that have ended."""
    return sum(os.times()[:4])


def bare_ingest(source: str, target: str) -> dict[str, float]:
    """One process, pyarrow's defaults, and no hash, check, split or search for duplicates."""
    import pyarrow as pa
    import pyarrow.parquet as pq

    schema = pa.schema({"value": pa.string()})
    with Path(source).open("rb") as file, pq.ParquetWriter(target, schema) as writer:
        while lines := list(islice(file, 10_000)):
            rows = map(orjson.loads, lines)
            values = [row["text"] if "text" in row else orjson.dumps(row["messages"]) for row in rows]
            writer.write_table(pa.table({"value": values}, schema))
    return {}


def bare_tokenizer(source: str, model: str) -> dict[str, float]:
    """The quickest batch call, on every core. Neither reading nor start-up is timed, and the ids are thrown away."""
    from tokenizers import Tokenizer

    tokenizer, tokens, seconds = Tokenizer.from_pretrained(model), 0, 0.0
    with Path(source).open("rb") as file:
        while texts := [orjson.loads(line)["text"] for line in islice(file, 1000)]:
            started = cpu_seconds()
            encodings = tokenizer.encode_batch_fast(texts, add_special_tokens=False)
            seconds += cpu_seconds() - started
            tokens += sum(map(len, encodings))
    return {"tokens": tokens, "seconds": seconds}


def trl(source: str, model: str, processes: str) -> dict[str, float]:
    """SFTTrainer's preparation with assistant-only masks. Neither loading the JSONL nor start-up is timed."""
    import datasets
    from transformers import AutoConfig, AutoModelForCausalLM, AutoTokenizer
    from trl import SFTConfig, SFTTrainer

    datasets.disable_progress_bars()
    with tempfile.TemporaryDirectory(dir=Path(source).parent) as folder:
        dataset = datasets.load_dataset("json", data_files=source, split="train", cache_dir=folder)
        network = AutoModelForCausalLM.from_config(AutoConfig.from_pretrained(model, num_hidden_layers=1))
        settings = SFTConfig(
            folder,
            assistant_only_loss=True,
            dataset_num_proc=int(processes),
            use_cpu=True,
            bf16=False,
            report_to="none",
        )
        tokenizer, started = AutoTokenizer.from_pretrained(model), cpu_seconds()
        prepared = SFTTrainer(network, settings, train_dataset=dataset, processing_class=tokenizer).train_dataset
        seconds = cpu_seconds() - started
        lengths = (len(chunk.flatten()) for chunk in prepared.data.column("input_ids").chunks)
        return {"tokens": sum(lengths), "seconds": seconds}


if __name__ == "__main__":
    peers = {"bare_ingest": bare_ingest, "bare_tokenizer": bare_tokenizer, "trl": trl}
    print(json.dumps(peers[sys.argv[1]](*sys.argv[2:])))
