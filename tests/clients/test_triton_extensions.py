"""Triton's repository, configuration, statistics and classification, over HTTP and gRPC."""

import base64
import json
import time
from typing import Any

import numpy as np
from served import STATE, call, echo, floats, running_sum, times
from tritons import Triton, WithTriton

TALLIES = {"success", "fail", "queue", "compute_input", "compute_infer", "compute_output", "cache_hit", "cache_miss"}


def states(triton: Triton, model: str) -> list[tuple[str, str]]:
    index = triton.read("get_model_repository_index")
    entries = index["models"] if triton.is_grpc else index
    return [(entry["version"], entry["state"]) for entry in entries if entry["name"] == model]


class Repository(WithTriton):
    def test_a_load_with_files_adds_a_version(self) -> None:
        for triton in self.both():
            model = triton.module.__name__
            for factor in 2, 3, 3:
                triton.client.load_model(model, config="{}", files={"file:7/model.onnx": times(factor)})
                self.assertEqual(triton.infer(model, floats(1)), factor)
            self.assertEqual(states(triton, model), [("1", "READY"), ("2", "READY")])
            self.assertEqual(triton.infer(model, floats(1), model_version="1"), 2)

    def test_a_config_names_the_program_and_its_state(self) -> None:
        state = [{"input_name": "sum", "output_name": "next", "dims": [1]}]
        config = json.dumps({"default_model_filename": "sum.onnx", "sequence_batching": {"state": state}})
        for triton in self.both():
            files = {"file:1/sum.onnx/model.onnx": running_sum(), "file:1/sum.onnx/data/w": b"w"}
            triton.client.load_model("sum", config=config, files=files)
            version = call(self.server, "GET", "/v1/models/sum/versions/latest").json()
            self.assertEqual((version["settings"]["state"], version["files"][0]["name"]), (STATE, "data/w"))

    def test_a_config_labels_and_reshapes_with_files_or_without(self) -> None:
        y = {"name": "y", "dataType": "TYPE_FP32", "dims": ["1", "2"], "reshape": {"shape": [2]}}
        labelled = {"maxBatchSize": 4, "output": [y | {"labelFilename": "names"}]}
        files = {"file:1/model.onnx": times(2, ("n", 2)), "file:names": b"cat\ndog"}
        for triton in self.both():
            model, outputs = triton.module.__name__, [triton.module.InferRequestedOutput("y", class_count=1)]
            triton.client.load_model(model, config=json.dumps(labelled), files=files)
            self.assertEqual(triton.infer(model, floats([1, 2])).tolist(), [[[2, 4]]])
            self.assertEqual(triton.infer(model, floats([1, 2]), outputs=outputs).tolist(), [[b"4.000000:1:dog"]])

            config = triton.read("get_model_config", model)
            triton.client.load_model(model, config=json.dumps(config["config"] if triton.is_grpc else config))
            self.assertEqual(states(triton, model), [("1", "READY")])
            triton.client.load_model(model, config='{"max_batch_size": 4}')
            self.assertEqual(triton.infer(model, floats([1, 2])).tolist(), [[2, 4]])
            self.assertEqual(triton.infer(model, floats([1, 2]), outputs=outputs).tolist(), [[b"4.000000:1"]])

    def test_an_unloaded_model_is_kept_and_is_not_ready(self) -> None:
        for triton in self.both():
            model = self.server.upload(times(2))
            triton.client.unload_model(model, unload_dependents=True)
            self.assertFalse(triton.client.is_model_ready(model) or triton.client.is_model_ready("absent"))
            self.assertEqual(states(triton, model), [("1", "UNAVAILABLE")])
            self.assertNotIn(model, str(call(self.server, "POST", "/v2/repository/index", {"ready": True}).json()))
            self.assertFalse(triton.read("get_inference_statistics", model)["model_stats"][0].get("memory_usage"))
            with self.refused("is unloaded"):
                triton.infer(model, floats(1))

            triton.client.load_model(model)
            self.assertTrue(triton.read("get_inference_statistics", model)["model_stats"][0]["memory_usage"])
            self.assertEqual(triton.infer(model, floats(1)), 2)
            triton.client.unload_model(model)
            self.server.try_upload(model, times(2)).json()
            self.assertTrue(triton.client.is_model_ready(model))

    def test_a_bad_load_names_its_fault_and_stores_nothing(self) -> None:
        sound = {"file:1/model.onnx": times(2)}
        cases: list[tuple[str, dict[str, bytes], str]] = [
            ("{}", sound | {"file:1/../../w": b""}, "not a file name"),
            ("{}", sound | {"file:/w": b""}, "not a file name"),
            ("{}", sound | {"file:2/model.onnx": times(3)}, "versions 1 and 2"),
            ("{}", {"file:1/model.plan": b""}, "no file:1/model.onnx"),
            ("{}", {"file:1/model.onnx": times(2)[:-9]}, "JSON|EOF"),
            ("name: 'm'", sound, 'parameter "config"'),
            ('{"batch_input": [{"target_name": ["n"]}]}', sound, "batch_input is not supported"),
            ('{"backend": "python"}', sound, "python"),
            ('{"output": [{"name": "y", "label_filename": "names"}]}', sound, "no file:names"),
            ('{"version_policy": {"specific": {"versions": [2]}}}', sound, "version_policy leaves out"),
            ("{}", {}, "there is no model"),
        ]
        for triton in self.both():
            for config, files, naming in cases:
                with self.subTest(naming), self.refused(naming):
                    triton.client.load_model("m", config=config, files=files)
            with self.refused("there is no model"):
                triton.client.unload_model("m")

    def test_base64_may_be_broken_into_lines(self) -> None:
        def load(file: Any) -> Any:
            return call(
                self.server, "POST", "/v2/repository/models/m/load", {"parameters": {"file:1/model.onnx": file}}
            )

        self.assertIn("not base64", load("?").error()[2])
        self.assertIn("must be a string", load(1).error()[2])
        self.assertEqual(load(base64.encodebytes(times(2)).decode()).json(), {"name": "m", "ready": True})


class Descriptions(WithTriton):
    def test_the_configuration_has_what_perf_analyzer_reads(self) -> None:
        batched, plain = self.server.upload(echo("BYTES", ("n", 4, "m"))), self.server.upload(echo("INT8", (2, "n")))
        alone, stateful = (
            self.server.upload(echo(), max_batch_requests=1),
            self.server.upload(running_sum(), state=STATE),
        )
        for triton in self.both():
            self.assertIn("statistics", triton.read("get_server_metadata")["extensions"])
            for model, is_batched, data_type, dims, scheduler in [
                (batched, True, "TYPE_STRING", [4, -1], {"dynamic_batching"}),
                (plain, False, "TYPE_INT8", [2, -1], {"dynamic_batching"}),
                (alone, False, "TYPE_FP32", [-1], set()),
                (stateful, False, "TYPE_FP32", [1], {"sequence_batching"}),
            ]:
                config = triton.read("get_model_config", model, "1")
                config = config["config"] if triton.is_grpc else config
                self.assertEqual(config.get("max_batch_size", 0) >= 4, is_batched)
                self.assertEqual({key for key in config if key.endswith("_batching")}, scheduler)
                for [tensor] in config["input"], config["output"]:
                    self.assertEqual((tensor["data_type"], list(map(int, tensor["dims"]))), (data_type, dims))

    def test_statistics_count_rows_runs_and_requests_that_never_waited(self) -> None:
        for triton in self.both():
            model, began = self.server.upload(times(2, ("n", 2))), time.time()
            for rows in 1, 4:
                triton.infer(model, np.ones((rows, 2), np.float32))
            with self.refused("shape"):
                triton.infer(model, floats(1))
            self.server.try_upload(model, times(3)).json()

            first, second = triton.read("get_inference_statistics", model)["model_stats"]
            self.assertEqual(triton.read("get_inference_statistics", model, "2")["model_stats"], [second])
            self.assertIn(second, triton.read("get_inference_statistics")["model_stats"])
            self.assertEqual([int(first["inference_count"]), int(first["execution_count"])], [5, 2])
            self.assertLess(abs(int(first["last_inference"]) / 1000 - began), 600)
            counts = {name: int(tally.get("count", 0)) for name, tally in first["inference_stats"].items()}
            self.assertEqual(counts, dict.fromkeys(TALLIES, 2) | {"fail": 1, "cache_hit": 0, "cache_miss": 0})
            self.assertGreater(int(first["inference_stats"]["compute_infer"]["ns"]), 0)
            self.assertEqual([int(batch["batch_size"]) for batch in first["batch_stats"]], [1])
            if not triton.is_grpc:
                self.assertEqual(second["inference_stats"], dict.fromkeys(TALLIES, {"count": 0, "ns": 0}))
            self.assertEqual(self.server.metric("millrace_requests_total", f'{model}",version="1",status="200"'), 2)

    def test_classification_ranks_each_row_and_finds_its_labels(self) -> None:
        for triton in self.both():
            files = {"file:1/model.onnx": times(2, ("n", "m")), "file:pet_labels.txt": b"cat\r\ndog\r\nfish\r\n"}
            triton.client.load_model("pets", config="{}", files=files)
            outputs = [triton.module.InferRequestedOutput("y", class_count=2)]
            self.assertEqual(
                triton.infer("pets", floats([1, 9, 4], [3, 2, 1]), outputs=outputs).tolist(),
                [[b"18.000000:1:dog", b"8.000000:2:fish"], [b"6.000000:0:cat", b"4.000000:1:dog"]],
            )
            self.assertEqual(triton.infer("pets", floats([1]), outputs=outputs).tolist(), [[b"2.000000:0"]])
            with self.refused('output "y".*BYTES'):
                triton.infer(self.server.upload(echo("BYTES")), np.array([b"a"], object), outputs=outputs)
