// Opens a Hailo model with Netron. Usage: node netron_oracle.js NETRON_FOLDER FILE; prints JSON.
import fs from "node:fs";
import path from "node:path";
import { pathToFileURL } from "node:url";

const [folder, file] = process.argv.slice(2);
const load = (name) => import(pathToFileURL(path.join(folder, `${name}.js`)));
const { BinaryStream } = await load("base");
const { ModelFactoryService } = await load("view");
await (await load("zip")).Archive.import();

const open = (name) => new BinaryStream(new Uint8Array(fs.readFileSync(name)));
const host = {
  identifier: path.basename(file),
  stream: open(file),
  require: load,
  asset: async (name) => fs.readFileSync(path.join(folder, name), "utf8"),
  fetch: async (name) => open(path.join(path.dirname(file), name)),
  error: (error) => console.error(error),
};
const model = await new ModelFactoryService(host).open(host);
const [graph] = model.modules;

const shapes = (ports) => ports.map((port) => port.value[0].type.shape.dimensions);
const describe = (node) => ({
  inputs: node.inputs.filter(({ name }) => name === "input").map(({ value }) => value[0].name.split("\n")[0]),
  activation: node.chain[0]?.name ?? null,
  weights: Object.fromEntries(
    node.inputs
      .filter(({ value }) => value[0].initializer?.values)
      .map(({ name, value }) => [name, Buffer.from(value[0].initializer.values).toString("hex")]),
  ),
});
console.log(
  JSON.stringify({
    format: model.format,
    state: model.metadata[0]?.value,
    inputs: shapes(graph.inputs),
    outputs: shapes(graph.outputs),
    nodes: Object.fromEntries(graph.nodes.map((node) => [node.name, describe(node)])),
  }),
);
