SwaggerUIBundle({
  url: "openapi.json",
  dom_id: "#api",
  deepLinking: true,
  tryItOutEnabled: true,
  // By default the page would send the spec's address to a validator on the internet.
  validatorUrl: null,
});
