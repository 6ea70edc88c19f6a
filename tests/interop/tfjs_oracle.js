// Asks the real TensorFlow.js. Usage: node tfjs_oracle.js COMMAND URL_OR_FOLDER; prints JSON.
import fs from "node:fs";
import tf from "@tensorflow/tfjs";

const base64 = (view) => Buffer.from(view.buffer, view.byteOffset, view.byteLength).toString("base64");

async function load(url) {
  const { format } = await (await fetch(url)).json();
  return format === "graph-model" ? tf.loadGraphModel(url) : tf.loadLayersModel(url);
}

const commands = {
  // Each weight's bytes, or for strings each element's.
  async weights(url) {
    const { weightData, weightSpecs } = await tf.io.http(url).load();
    const values = {};
    for (const [name, tensor] of Object.entries(tf.io.decodeWeights(weightData, weightSpecs))) {
      values[name] = tensor.dtype === "string" ? (await tensor.bytes()).map(base64) : base64(tensor.dataSync());
    }
    return values;
  },

  async predict(url) {
    const model = await load(url);
    const inputs = model.inputs.map(({ shape, dtype }, seed) => {
      const sizes = shape.map((size, axis) => (size > 0 ? size : axis ? 64 : 1));
      return tf.randomUniform(sizes, 0, 255, dtype, seed + 1);
    });
    const outputs = model instanceof tf.GraphModel ? await model.executeAsync(inputs) : model.predict(inputs);
    return [outputs].flat().map((tensor) => tensor.arraySync());
  },

  // A graph model's nodes and their inputs.
  async edges(url) {
    const { nodes } = (await load(url)).executor.graph;
    return Object.fromEntries(Object.values(nodes).map((node) => [node.name, node.inputs.map((input) => input.name)]));
  },

  // Writes a compiled model with a nested one that is called twice, and its optimizer's state.
  async save(folder) {
    const inner = tf.input({ shape: [3], name: "in" });
    const dense = tf.layers.dense({ units: 2, activation: "relu", name: "dense" });
    const tower = tf.model({ inputs: inner, outputs: dense.apply(inner), name: "tower" });
    const inputs = ["a", "b"].map((name) => tf.input({ shape: [3], name }));
    const [left, right] = inputs.map((input) => tower.apply(input));
    const model = tf.model({ inputs, outputs: tf.layers.concatenate({ name: "join" }).apply([right, left]) });
    model.compile({ optimizer: "adam", loss: "meanSquaredError" });
    await model.trainOnBatch([tf.ones([1, 3]), tf.ones([1, 3])], tf.ones([1, 4]));
    const handler = tf.io.withSaveHandler(async ({ weightData, weightSpecs, ...rest }) => {
      const weightsManifest = [{ paths: ["weights.bin"], weights: weightSpecs }];
      fs.writeFileSync(`${folder}/model.json`, JSON.stringify({ ...rest, weightsManifest }));
      fs.writeFileSync(`${folder}/weights.bin`, Buffer.from(weightData));
    });
    await model.save(handler, { includeOptimizer: true });
    return null;
  },
};

tf.enableProdMode();
const [command, argument] = process.argv.slice(2);
console.log(JSON.stringify(await commands[command](argument)));
