SwaggerUIBundle({
  url: "openapi.json",
  dom_id: "#api",
  deepLinking: true,
  tryItOutEnabled: true,
  // By default the page would send the spec's address to a validator on the internet.
  validatorUrl: null,
  // The page sends a form's blank fields too, which the server would refuse.
  requestInterceptor(request) {
    if (request.body instanceof FormData) {
      for (const [name, value] of [...request.body]) if (value === "") request.body.delete(name);
    }
    return request;
  },
});
