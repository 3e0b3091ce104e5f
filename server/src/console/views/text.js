// Sends text to a model that embeds, reranks, classifies, tags or answers, and shows what it makes of it.

import { call, curl, jsonFlag, modelPath } from "../scripts/api.js";
import { h, show } from "../scripts/dom.js";
import { score } from "../scripts/format.js";
import { badge, card, classTable, curlDetails, field, prose, roundTrip, sendingForm, table } from "../scripts/widgets.js";

const SHOWN_NUMBERS = 4;

const lines = (text) => text.split("\n").filter((line) => line.trim());
const predict = (model, inputs, parameters) => [`${modelPath(model)}/predict`, { inputs, parameters }];

function cosine(one, other) {
  const dot = (a, b) => a.reduce((sum, number, index) => sum + number * b[index], 0);
  return dot(one, other) / Math.sqrt(dot(one, one) * dot(other, other));
}

/** By task: its boxes with their examples, the path and body that they make, and how to show the reply. */
const TASKS = {
  embed: {
    boxes: { "Texts, one on each line": "Water turns the wheel.\nA river drives the mill.\nThe cat is asleep." },
    request: (model, texts) => ["v1/embeddings", { model, input: lines(texts) }],
    draw: ({ data }, texts) => [
      table("Embeddings", ["Text", ">Similarity", "Vector"], data, ({ index, embedding }) => [
        prose(lines(texts)[index]),
        score(cosine(data[0].embedding, embedding)),
        h("span.name", `${embedding.slice(0, SHOWN_NUMBERS).map(score).join(", ")}, … (${embedding.length})`),
      ]),
      h("p.quiet", "Similarity is the cosine with the first text."),
    ],
  },
  rerank: {
    boxes: { Query: "What turns a mill?", "Documents, one on each line": "Flour is sold by the sack.\nA water wheel." },
    request: (model, query, documents) => ["v1/rerank", { model, query, documents: lines(documents) }],
    draw: ({ results }, _, documents) =>
      table("Ranking", ["Document", ">Score"], results, ({ index, relevance_score }) => [
        prose(lines(documents)[index]),
        score(relevance_score),
      ]),
  },
  classify: {
    boxes: { Text: "What a fine morning!" },
    request: predict,
    draw: ([classes]) => classTable(classes),
  },
  tag: {
    boxes: { Text: "Ada Lovelace lived in London." },
    request: predict,
    draw: (entities, text) =>
      entities.length
        ? table("Entities", ["Text", "Tag", ">Score"], entities, (it) => [
            prose([...text].slice(it.start, it.end).join("")),
            badge(it.entity_group),
            score(it.score),
          ])
        : h("p.quiet", "It found no entity."),
  },
  answer: {
    boxes: { Question: "What turns the mill?", Context: "Water from the river turns the mill." },
    request: (model, question, context) => predict(model, { question, context }, { align_to_words: true }),
    draw: (answer) => table("Answer", ["Answer", ">Score"], [answer], (it) => [prose(it.answer), score(it.score)]),
  },
};

export function textTab({ signal, version }) {
  const { boxes, request, draw } = TASKS[version.task];
  const editors = Object.values(boxes).map((example) => h("textarea", { rows: lines(example).length + 1 }, example));
  const reply = h("div.stack", h("p.quiet", "Send a text to see the reply here."));

  async function submit() {
    show(reply, h("p.quiet", "No reply yet."));
    const texts = editors.map(({ value }) => value);
    const [path, json] = request(`${version.name}:${version.version}`, ...texts);
    const [body, began] = [JSON.stringify(json), performance.now()];
    const answer = await (await call(path, { method: "POST", body, signal })).json();
    show(reply, roundTrip(began), draw(answer, ...texts), curlDetails(curl(path, jsonFlag(body))));
  }

  const content = Object.keys(boxes).map((label, index) => field(label, editors[index]));
  return h("div.columns", card("Request", sendingForm(submit, content)), card("Reply", reply));
}
