// Uploads a program, runs it, reads its plan and handles an error. Put it in the SDK's `src`, and compile that.
// Usage: node use-sdk.js URL examples/digits.json

import { Configuration, Datatype, ErrorReplyFromJSON, InferenceApi, ModelsApi, ResponseError } from "./index";

// All that this needs of Node, so that its type definitions need not be installed.
declare const process: { argv: string[]; env: Record<string, string | undefined> };
declare function require(name: "fs"): { readFileSync(path: string): Uint8Array };

const SEVEN = [[1, 1, 1], [0, 0, 1], [0, 1, 1], [0, 1, 0], [0, 1, 0]];

async function main(url: string, path: string) {
  const configuration = new Configuration({ basePath: url, accessToken: process.env.MILLRACE_KEY });
  const [models, inference] = [new ModelsApi(configuration), new InferenceApi(configuration)];
  const name = "digits";

  const program = new Blob([require("fs").readFileSync(path)]);
  const version = await models.uploadVersion({ name, program, settings: { maxQueue: 64 } });
  console.log(`version ${version.version} takes ${version.inputs[0].name}, and queues ${version.settings.maxQueue}`);

  const pixels = { name: "pixels", datatype: Datatype.Fp32, shape: [1, 5, 3], data: SEVEN };
  const reply = await inference.infer({ name, inferRequest: { inputs: [pixels] } });
  console.log(`the digit is ${reply.outputs.find((output) => output.name === "digit")?.data?.[0]}`);

  const plan = await models.getPlan({ name, version: "latest", target: "cpu" });
  console.log("the steps are", ...plan.steps.map((step) => step.op));

  try {
    await inference.infer({ name, inferRequest: { inputs: [] } });
  } catch (thrown) {
    if (!(thrown instanceof ResponseError)) throw thrown;
    const refusal = ErrorReplyFromJSON(await thrown.response.json());
    console.log(`${refusal.code}: ${refusal.error}`);
  }
}

main(process.argv[2], process.argv[3]);
