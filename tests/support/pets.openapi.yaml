openapi: 3.0.3
info: {title: Pets, version: "1"}
servers: [{url: "https://{region}.pets.test/v1", variables: {region: {default: eu}}}]
paths:
  /shops/{shop}/pets:
    parameters: [{$ref: "#/components/parameters/shop"}]
    get:
      operationId: pets/list
      tags: [read]
      parameters:
        - {name: name, in: query, schema: {type: string}}
        - {name: page, in: query, schema: {type: integer}}
        - {name: X-Trace, in: header, required: true, schema: {type: string}}
      responses:
        200:
          description: The pets.
          content:
            application/json:
              schema: {type: object, properties: {total: {type: integer}, items: {type: array, items: {$ref: "#/components/schemas/Pet"}}}}
    post:
      operationId: pets/create
      requestBody: &body {required: true, content: {application/json: {schema: {$ref: "#/components/schemas/Pet"}}}}
      responses: {201: {$ref: "#/components/responses/Pet"}, 400: {description: Invalid.}}
  /shops/{shop}/pets/{petId}:
    parameters:
      - $ref: "#/components/parameters/shop"
      - {name: petId, in: path, required: true, schema: {type: integer}}
    get: {operationId: pets/get, summary: Get a pet., tags: [read], responses: {200: {$ref: "#/components/responses/Pet"}}}
    patch: {operationId: pets/update, requestBody: *body, responses: {200: {$ref: "#/components/responses/Pet"}}}
    delete: {responses: {204: {description: Deleted.}}}
  /files/{path}:
    get:
      operationId: download
      parameters: [{name: path, in: path, required: true, x-multi-segment: true, schema: {type: string}}]
      responses: {200: {description: A file., content: {text/plain: {example: "{{ literal }}"}}}}
components:
  parameters:
    shop: {name: shop, in: path, required: true, schema: {type: string}}
  examples:
    Rex: {value: {id: 7, name: Rex, age: 3}}
  responses:
    Pet:
      description: A pet.
      content: {application/json: {examples: {rex: {$ref: "#/components/examples/Rex"}}}}
  schemas:
    Pet:
      allOf:
        - {type: object, required: [id], properties: {id: {type: integer, readOnly: true}}}
        - required: [name]
          properties:
            name: {type: string}
            age: {type: integer, nullable: true, minimum: 0, exclusiveMinimum: true}
            parent: {$ref: "#/components/schemas/Pet"}
