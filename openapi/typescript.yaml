# For OpenAPI Generator. The SDK needs only `fetch`, so it runs in browsers and on Node 18 or later.
generatorName: typescript-fetch
additionalProperties:
  npmName: millrace-client
  supportsES6: true
modelNameMappings:
  Error: ErrorReply
globalProperties:
  apiDocs: false
  modelDocs: false
