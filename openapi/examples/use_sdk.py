"""Uploads a program, runs it, reads its plan and handles an error. Usage: use_sdk.py URL examples/digits.json"""

import os
import sys

from millrace_client import AuthenticatedClient
from millrace_client.api.inference import infer
from millrace_client.api.models import get_plan, upload_version
from millrace_client.models import Error, InferRequest, InferResponse, Plan, RequestInput, Settings, UploadForm, Version
from millrace_client.types import File

SEVEN = [[1, 1, 1], [0, 0, 1], [0, 1, 1], [0, 1, 0], [0, 1, 0]]


def main(url: str, path: str) -> None:
    client = AuthenticatedClient(url, token=os.environ.get("MILLRACE_KEY", "none"))
    with open(path, "rb") as program:
        form = UploadForm(program=File(program, "digits.json"), settings=Settings(max_queue=64))
        version = upload_version.sync("digits", client=client, body=form)
    assert isinstance(version, Version), version
    print(f"version {version.version} takes {version.inputs[0].name}, and queues {version.settings.max_queue}")

    pixels = RequestInput(name="pixels", datatype="FP32", shape=[1, 5, 3], data=SEVEN)
    reply = infer.sync("digits", client=client, body=InferRequest(inputs=[pixels]))
    assert isinstance(reply, InferResponse), reply
    print("the digit is", next(output.data[0] for output in reply.outputs if output.name == "digit"))

    plan = get_plan.sync("digits", "latest", client=client, target="cpu")
    assert isinstance(plan, Plan), plan
    print("the steps are", *(step.op for step in plan.steps))

    refusal = infer.sync("digits", client=client, body=InferRequest(inputs=[]))
    assert isinstance(refusal, Error), refusal
    print(f"{refusal.code}: {refusal.error}")


if __name__ == "__main__":
    main(*sys.argv[1:])
