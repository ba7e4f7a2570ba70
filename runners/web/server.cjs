// Runs models on onnxruntime-web for node.py. A message is JSON, and then the bytes of its `tensors`.
// A request starts with the length of its JSON, and that of a reply is one line.
const fs = require("node:fs");
const path = require("node:path");
const { createRequire } = require("node:module");

console.log = console.info = console.error; // stdout carries the replies
const pause = () => Atomics.wait(new Int32Array(new SharedArrayBuffer(4)), 0, 0, 1);
let ort, session;

function transfer(move, descriptor, bytes) {
  for (let done = 0; done < bytes.length; ) {
    try {
      const count = move(descriptor, bytes, done, Math.min(bytes.length - done, 1 << 30));
      if (!count) process.exit(0);
      done += count;
    } catch (error) {
      if (error.code !== "EAGAIN") process.exit(0); // the parent has gone
      pause();
    }
  }
  return bytes;
}

const read = (length) => transfer(fs.readSync, 0, new Uint8Array(length));
const write = (bytes) => transfer(fs.writeSync, 1, bytes);

const ARRAYS = {
  float32: Float32Array, float64: Float64Array, float16: Uint16Array, bool: Uint8Array,
  int8: Int8Array, int16: Int16Array, int32: Int32Array, int64: BigInt64Array,
  uint8: Uint8Array, uint16: Uint16Array, uint32: Uint32Array, uint64: BigUint64Array,
};

const verbs = {
  start() {
    ort = createRequire(path.join(process.cwd(), "index.js"))("onnxruntime-web");
    ort.env.wasm.numThreads = 1;
    ort.env.logLevel = "fatal";
    return { version: ort.env.versions.web };
  },
  async load({ folder, locations, level }, [model]) {
    const externalData = locations.map((name) => ({ path: name, data: fs.readFileSync(path.join(folder, name)) }));
    const options = { executionProviders: ["wasm"], externalData, graphOptimizationLevel: level, logSeverityLevel: 4 };
    session = await ort.InferenceSession.create(model, options);
    return {};
  },
  async infer({ tensors }, parts) {
    const feed = tensors.map(({ name, type, shape, strings }, i) => {
      if (!strings && !ARRAYS[type]) throw new Error(`it takes no ${type}, which the input '${name}' is`);
      return [name, new ort.Tensor(type, strings ?? new ARRAYS[type](parts[i].buffer), shape)];
    });
    const started = performance.now();
    const outputs = Object.entries(await session.run(Object.fromEntries(feed), { logSeverityLevel: 4 }));
    const seconds = (performance.now() - started) / 1000;
    return {
      seconds,
      tensors: outputs.map(([name, { type, dims, data }]) =>
        type === "string" ? { name, type, shape: dims, strings: data, size: 0 } : { name, type, shape: dims, size: data.byteLength }),
      parts: outputs.map(([, { type, data }]) =>
        type === "string" ? new Uint8Array() : new Uint8Array(data.buffer, data.byteOffset, data.byteLength)),
    };
  },
  async release() {
    await session?.release();
    session = undefined;
    return {};
  },
};

(async () => {
  for (;;) {
    const request = JSON.parse(Buffer.from(read(Buffer.from(read(4)).readUInt32BE())).toString());
    const given = request.tensors.map(({ size }) => read(size));
    let reply;
    try {
      reply = await verbs[request.verb](request, given);
    } catch (error) {
      reply = { error: String(error?.message ?? error), code: error?.code, isFatal: error instanceof WebAssembly.RuntimeError };
    }
    const { parts = [], ...header } = reply;
    [Buffer.from(JSON.stringify(header) + "\n"), ...parts].forEach(write);
  }
})();
