"""Ensembles, as Triton's clients load, read and run them, over HTTP and gRPC."""

import json
from typing import Any

from served import floats, times
from tritons import WithTriton

STEPS = [
    {"model_name": "second", "model_version": -1, "input_map": {"x": "HALFWAY"}, "output_map": {"y": "DONE"}},
    {"model_name": "first", "model_version": 1, "input_map": {"x": "RAW"}, "output_map": {"y": "HALFWAY"}},
]
CONFIG: dict[str, Any] = {
    "platform": "ensemble",
    "max_batch_size": 8,
    "input": [{"name": "RAW", "data_type": "TYPE_FP32", "dims": [2]}],
    "output": [{"name": "DONE", "data_type": "TYPE_FP32", "dims": [2], "label_filename": "labels.txt"}],
    "ensemble_scheduling": {"step": STEPS},
}
FILES = {"file:labels.txt": b"cat\ndog\n", "file:1/empty": b""}


class Ensembles(WithTriton):
    def setUp(self) -> None:
        super().setUp()
        for name, factor in ("first", 2), ("second", 3):
            self.server.try_upload(name, times(factor, ("n", 2))).json()

    def test_an_ensemble_is_loaded_described_and_run(self) -> None:
        for triton in self.both():
            model = triton.module.__name__
            triton.client.load_model(model, config=json.dumps(CONFIG), files=FILES)
            raw = [triton.input("RAW", floats([1, 2], [4, 3]))]
            self.assertEqual(triton.client.infer(model, raw).as_numpy("DONE").tolist(), [[6, 12], [24, 18]])
            ranked = triton.client.infer(
                model, raw, outputs=[triton.module.InferRequestedOutput("DONE", class_count=1)]
            )
            self.assertEqual([row[0].split(b":")[2] for row in ranked.as_numpy("DONE")], [b"dog", b"cat"])

            metadata = triton.read("get_model_metadata", model)
            self.assertEqual((metadata["platform"], metadata["versions"]), ("ensemble", ["1"]))
            tensors = [
                (each["name"], list(map(int, each["shape"]))) for each in metadata["inputs"] + metadata["outputs"]
            ]
            self.assertEqual(tensors, [("RAW", [-1, 2]), ("DONE", [-1, 2])])
            config = triton.read("get_model_config", model)
            config = config["config"] if triton.is_grpc else config
            steps = [
                step | {"model_version": int(step["model_version"])} for step in config["ensemble_scheduling"]["step"]
            ]
            self.assertEqual((config["platform"], steps), ("ensemble", STEPS))
            self.assertNotIn("dynamic_batching", config)
            triton.client.load_model(model, config=json.dumps(config))
            self.assertEqual(triton.read("get_model_metadata", model)["versions"], ["1"])

    def test_members_count_the_requests_of_ensembles_around_them(self) -> None:
        triton = next(iter(self.both()))
        step = {"model_name": "inner", "model_version": -1, "input_map": {"RAW": "RAW"}, "output_map": {"DONE": "DONE"}}
        for model, config in {"inner": CONFIG, "outer": CONFIG | {"ensemble_scheduling": {"step": [step]}}}.items():
            triton.client.load_model(model, config=json.dumps(config), files=FILES)
            triton.client.infer(model, [triton.input("RAW", floats([1, 2]))])
        every = triton.read("get_inference_statistics", "")["model_stats"]
        queued = {each["name"]: int(each["inference_stats"]["queue"]["count"]) for each in every}
        self.assertEqual([queued[model] for model in ("first", "second", "inner", "outer")], [2, 2, 2, 1])

    def test_members_are_loaded_with_it_and_unloaded_on_request(self) -> None:
        for triton in self.both():

            def ready(client: Any = triton.client) -> list[bool]:
                return [client.is_model_ready(model) for model in ("all", "first", "second")]

            triton.client.load_model("all", config=json.dumps(CONFIG), files=FILES)
            triton.client.unload_model("all")
            self.assertEqual(ready(), [False, True, True])
            triton.client.unload_model("all", unload_dependents=True)
            self.assertEqual(ready(), [False, False, False])
            triton.client.load_model("all")
            self.assertEqual(ready(), [True, True, True])

            triton.client.load_model("other", config=json.dumps(CONFIG), files=FILES)
            triton.client.unload_model("all", unload_dependents=True)
            self.assertEqual(ready(), [False, True, True])
            triton.client.unload_model("other")
