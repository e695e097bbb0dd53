SwaggerUIBundle({ url: "openapi.json", dom_id: "main", deepLinking: true, validatorUrl: null });
