openapi: 3.1.0
info:
  title: cachewatch
  summary: A live, typed, in-memory copy of a control plane.
  description: Every GET route also answers HEAD. Later releases may add fields to any object.
  license: {name: Apache-2.0, identifier: Apache-2.0}
  version: set when served
security:
  - {}
  - token: []

paths:
  /:
    get:
      operationId: page
      summary: The live, read-only page. It holds no data, and asks for a token if the server needs one.
      security: []
      responses:
        "200":
          description: The page.
          content:
            text/html:
              schema: {type: string}
        default: {$ref: "#/components/responses/Error"}

  /page/{name}:
    get:
      operationId: pageFile
      summary: A script, style sheet or image of the page. Their names may change in any release.
      security: []
      parameters:
        - {name: name, in: path, required: true, schema: {type: string}}
      responses:
        "200":
          description: The file.
          content:
            "*/*":
              schema: {type: string}
        default: {$ref: "#/components/responses/Error"}

  /livez:
    get:
      operationId: livez
      summary: Whether the daemon runs, whatever its upstreams do.
      security: []
      responses:
        "200": {$ref: "#/components/responses/Text"}
        "503": {$ref: "#/components/responses/Text"}

  /readyz:
    get:
      operationId: readyz
      summary: Whether every required source has synced and is not stale for longer than max_staleness.
      parameters:
        - name: verbose
          in: query
          description: >-
            Add a line per feed: `[+]` is live, `[-]` fails the check, and `[!]` is not live but does not fail it. A server
            with tokens adds them only for a client that sends one.
          schema: {type: boolean}
      responses:
        "200": {$ref: "#/components/responses/Text"}
        "503": {$ref: "#/components/responses/Text"}
        default: {$ref: "#/components/responses/Error"}

  /metrics:
    get:
      operationId: metrics
      summary: Metrics in the Prometheus text format, gzipped on request.
      responses:
        "200": {$ref: "#/components/responses/Text"}
        default: {$ref: "#/components/responses/Error"}

  /k8s/{source}/{path}:
    get:
      summary: The Kubernetes API, answered from the cache
      description: >-
        Discovery, get, list and watch, with the parameters and answers of the API server. A source with `delegate`
        takes the caller's cluster token instead of the daemon's, and forwards every other request.
      parameters:
        - {name: source, in: path, required: true, schema: {type: string}}
        - {name: path, in: path, required: true, schema: {type: string}, description: "Such as `api/v1/pods`."}
      responses:
        "200": {description: What the API server would answer.}
        default: {description: A Kubernetes `Status` that says why not.}

  /openapi.json:
    get:
      operationId: openapi
      summary: This description.
      security: []
      responses:
        "200":
          description: An OpenAPI document.
          content:
            application/json:
              schema: {type: object}

  /v1/sources:
    get:
      operationId: listSources
      summary: The health of every source and feed.
      parameters:
        - $ref: "#/components/parameters/at"
      responses:
        "200":
          description: The sources, by name.
          content:
            application/json:
              schema:
                type: object
                required: [items]
                properties:
                  at: {type: string, format: date-time, description: The past moment that this is about. Absent for the present.}
                  history:
                    type: object
                    description: Absent if history is off, and in an answer about the past.
                    properties:
                      problem: {type: [string, "null"], description: Why it is not being recorded as it should be.}
                  items: {type: array, items: {$ref: "#/components/schemas/Source"}}
        default: {$ref: "#/components/responses/Error"}

  /v1/watch:
    get:
      operationId: watch
      summary: The current state, then changes, health and heartbeats, without end.
      description: |
        The answer is 503 until the selection is ready. Then it is a frame per line, or with `Accept: application/vnd.msgpack`
        one msgpack map after another. This is version 1 of the stream. Ignore the types and fields that you don't know; a
        field at its default may be left out.

        | `type` | Fields | Meaning |
        |---|---|---|
        | `hello` | `version`, `heartbeat`; `warnings` about paths and `shards` by source, if any | Always first |
        | `resync` | `reason` | What you hold can't be continued; a `snapshot` follows |
        | `snapshot` | `restored` | The current state follows, in no order, up to `synced`. If `restored`, some is from a warm start and may be older than yours |
        | `kind` | `source`, `kind`, `aliases`, `parent`, `origin`, `details`, `packed` | Comes before the kind's entities, on each connection and in each snapshot |
        | `added`, `updated` | `source`, `kind`, `scope`, `scope_name`, `name`, `revision`, `time`, `value`, `fingerprints` | Put the value. An entity that enters the filter is `added` |
        | `removed` | The same, with the last value; the upstream's `version` of the deletion, if known | It is gone, or has left the filter |
        | `forgotten` | The same | No feed can see it any more; it may still exist |
        | `entities` | `source`, `kind`, `scope`, `names`, `values`, `fingerprints` by name | In a msgpack snapshot, in place of `added` |
        | `unsendable` | `source`, `kind`, `scope`, `name`, `reason` | It exists, but its value can't be encoded; keep what you have |
        | `synced` | `revision`, `ready`, `stale`, `incomplete`, `narrowed`, `feeds` | You are up to date. After a `snapshot`, drop what it left out |
        | `commit` | `revision` | The changes so far are whole upstream batches |
        | `reading` | `source`, `scope`, `ago`, `problem` | In msgpack: Juju's status was read for the scope, `ago` seconds ago, unless there is a `problem` |
        | `feed` | `source`, `feed`, `state`, `error`, `readable`, `confirmed`, what it covers, and more | A feed came, or its health changed |
        | `feed_removed` | `source`, `feed` | A feed went |
        | `heartbeat` | `revision`, `ready`, `stale`, `incomplete`, `narrowed`, `last_contact` | On time, and after each change of health |
        | `error` | `message` | The stream ends: a name in the query has become ambiguous, or its kind or source has gone |

        Values are redacted. `fingerprints` has a keyed hash for each secret; the key is new for each run of the daemon, and a
        tag of it stands before the dot. For Kubernetes the field is called `secrets`. `time` is the Unix time at which the
        primary saw the change; a snapshot's entities have none, nor has what a replica's resync found. A feed's
        `undecodable` has the kind, scope and name of each such entity, where a null part may be anything. In msgpack, an integer
        beyond 64 bits is extension type 1, holding its decimal digits. A frame is at most 256 MiB.
      parameters:
        - $ref: "#/components/parameters/kind"
        - $ref: "#/components/parameters/source"
        - $ref: "#/components/parameters/scope"
        - $ref: "#/components/parameters/name"
        - $ref: "#/components/parameters/labels"
        - $ref: "#/components/parameters/where"
        - $ref: "#/components/parameters/expr"
        - name: since
          in: query
          description: A revision to go on from. If that can't be done, the stream says `resync`.
          schema: {type: string}
        - name: heartbeat
          in: query
          description: The time between heartbeats, from 50ms to 5m.
          schema: {type: string, default: 10s}
        - name: packed
          in: query
          description: For replicas, in msgpack. The origins whose kinds may come in their compact form.
          schema: {type: array, items: {type: string}}
        - $ref: "#/components/parameters/at"
      responses:
        "200":
          description: A stream of frames, each an object with a `type`. It is msgpack if `Accept` asks for that.
          content:
            application/x-ndjson:
              schema: {type: string}
            application/vnd.msgpack: {}
        default: {$ref: "#/components/responses/Error"}

  /v1/entities/{kind}:
    get:
      operationId: listEntities
      summary: One page of the entities of a kind, in key order.
      description: |
        `kind` is a Juju kind such as `unit`, or a Kubernetes resource as kubectl names it. To get one entity, give `scope`
        and `name`; an absent one is an empty `items`.

        Pages are not one snapshot: each is read when it is asked for, and starts after the last key of the one before. An
        entity that exists throughout appears exactly once, and a `continue` never expires.

        With `rows=true`, the page has `tables`, one for each source in it, and each item has a `row`:

        ```json
        {"tables": [{"source": "cluster", "kind": "pods", "scope": "Namespace",
                     "columns": [{"name": "Name", "type": "string", "format": "name", "priority": 0}]}],
         "items": [{"row": {"cells": ["web-1"], "level": "red", "status": "CrashLoopBackOff", "reason": "back-off 5m"}}]}
        ```

        `scope` is the heading for the entities' scopes, and a column of `priority` 1 is wide. A cell that shows elapsed time is
        `{"since": 1798214667.0, "text": "3 ({} ago)"}`: put the time since that Unix time in place of `{}`.
      parameters:
        - {name: kind, in: path, required: true, schema: {type: string}, example: unit}
        - $ref: "#/components/parameters/source"
        - $ref: "#/components/parameters/scope"
        - $ref: "#/components/parameters/name"
        - $ref: "#/components/parameters/labels"
        - $ref: "#/components/parameters/where"
        - $ref: "#/components/parameters/expr"
        - name: limit
          in: query
          description: The most items to give. No page holds more than 100,000.
          schema: {type: integer, minimum: 1, default: 1000}
        - name: continue
          in: query
          description: The `continue` of the previous page.
          schema: {type: string}
        - name: rows
          in: query
          description: Give the columns as `tables`, and each item's cells and health as `row`.
          schema: {type: boolean, default: false}
        - name: fresh
          in: query
          description: Answer 503 rather than give stale or incomplete data.
          schema: {type: boolean, default: false}
        - $ref: "#/components/parameters/at"
      responses:
        "200":
          description: A page.
          content:
            application/json:
              schema: {$ref: "#/components/schemas/Page"}
        default: {$ref: "#/components/responses/Error"}

  /v1/history:
    get:
      operationId: listChanges
      summary: One page of the changes that history has kept. A filter takes a change if its old or its new value passes.
      parameters:
        - $ref: "#/components/parameters/kind"
        - $ref: "#/components/parameters/source"
        - $ref: "#/components/parameters/scope"
        - $ref: "#/components/parameters/name"
        - $ref: "#/components/parameters/labels"
        - $ref: "#/components/parameters/where"
        - $ref: "#/components/parameters/expr"
        - $ref: "#/components/parameters/since"
        - $ref: "#/components/parameters/until"
        - $ref: "#/components/parameters/values"
        - name: order
          in: query
          description: Which change comes first.
          schema: {type: string, enum: [oldest, newest], default: oldest}
        - name: limit
          in: query
          description: The most items to give. A page also ends at 10,000 changes looked at or 8 MiB of values, so it may be short.
          schema: {type: integer, minimum: 1, default: 1000}
        - {name: continue, in: query, description: The `continue` of the previous page., schema: {type: string}}
      responses:
        "200":
          description: A page.
          content:
            application/json:
              schema: {$ref: "#/components/schemas/History"}
        default: {$ref: "#/components/responses/Error"}

  /v1/diff:
    get:
      operationId: diff
      summary: The net difference from `since`, which is required, to `until`. Entities are in the order of their first changes.
      parameters:
        - $ref: "#/components/parameters/kind"
        - $ref: "#/components/parameters/source"
        - $ref: "#/components/parameters/scope"
        - $ref: "#/components/parameters/name"
        - $ref: "#/components/parameters/labels"
        - $ref: "#/components/parameters/where"
        - $ref: "#/components/parameters/expr"
        - $ref: "#/components/parameters/since"
        - $ref: "#/components/parameters/until"
        - $ref: "#/components/parameters/values"
        - name: limit
          in: query
          description: The most items to give. An answer holds at most 10,000, and about 8 MiB of values.
          schema: {type: integer, minimum: 1, default: 1000}
      responses:
        "200":
          description: The difference.
          content:
            application/json:
              schema: {$ref: "#/components/schemas/Diff"}
        default: {$ref: "#/components/responses/Error"}

  /v1/schemas/{kind}:
    get:
      operationId: getSchema
      summary: The fields of a Kubernetes kind, against which replicas check paths.
      parameters:
        - {name: kind, in: path, required: true, schema: {type: string}, example: pods}
        - $ref: "#/components/parameters/source"
      responses:
        "200":
          description: The types in `nodes`, which name one another by position, and the position of the `root`.
          content:
            application/json:
              schema: {type: object}
        default: {$ref: "#/components/responses/Error"}

  /v1/readings:
    post:
      operationId: askForReadings
      summary: Have Juju's status read soon, as replicas do for their waits. A token that may only read is enough.
      requestBody:
        required: true
        content:
          application/json:
            schema:
              description: Pairs of a source and a model's UUID. Those that the cache doesn't hold are passed over.
              type: array
              items: {type: array, items: {type: string}, minItems: 2, maxItems: 2}
      responses:
        "202":
          description: The readings will be made, at the source's pace.
          content:
            application/json:
              schema: {type: object}
        default: {$ref: "#/components/responses/Error"}

  /v1/sources/{source}/juju-api:
    get:
      operationId: getJujuAPI
      summary: How Juju's clients reach a source that has `api_listen`.
      parameters:
        - {name: source, in: path, required: true, description: The source's name., schema: {type: string}}
      responses:
        "200":
          description: What `cachewatch juju-data` writes into client files.
          content:
            application/json:
              schema:
                type: object
                required: [name, uuid, endpoint, ca_cert, models]
                properties:
                  name: {type: string}
                  uuid: {type: string}
                  endpoint: {type: string}
                  ca_cert: {type: string}
                  models: {type: array, items: {type: object}}
        default: {$ref: "#/components/responses/Error"}

  /v1/summaries:
    get:
      operationId: listSummaries
      summary: A red, yellow or green summary of each Juju model.
      parameters:
        - $ref: "#/components/parameters/source"
        - $ref: "#/components/parameters/scope"
        - {name: fresh, in: query, description: Answer 503 rather than give stale or incomplete data., schema: {type: boolean}}
        - {name: user, in: query, description: Only the models that this user may see., schema: {type: string}}
        - $ref: "#/components/parameters/at"
      responses:
        "200":
          description: The summaries, by source and UUID.
          content:
            application/json:
              schema: {$ref: "#/components/schemas/Summaries"}
        default: {$ref: "#/components/responses/Error"}

  /v1/report:
    get:
      operationId: report
      summary: What each Juju model holds, with its secrets redacted.
      parameters:
        - $ref: "#/components/parameters/source"
        - $ref: "#/components/parameters/scope"
        - {name: fresh, in: query, description: Answer 503 rather than give stale or incomplete data., schema: {type: boolean}}
      responses:
        "200":
          description: The report.
          content:
            application/json:
              schema: {$ref: "#/components/schemas/Report"}
        default: {$ref: "#/components/responses/Error"}

  /v1/jobs:
    get:
      operationId: listJobs
      summary: The jobs that run, then those that wait. Only a daemon with jobs has these routes.
      parameters:
        - {name: action, in: query, description: Only jobs of this action., schema: {type: string}}
        - {name: subject, in: query, description: Only jobs with this subject., schema: {type: string}}
        - {name: state, in: query, description: Only jobs in this state., schema: {type: string}}
        - {name: pool, in: query, description: Only jobs in or under this pool., schema: {type: string}}
        - {name: limit, in: query, description: The most to give., schema: {type: integer, minimum: 1, default: 1000}}
      responses:
        "200": {$ref: "#/components/responses/Jobs"}
        default: {$ref: "#/components/responses/Error"}
    post:
      operationId: submitJob
      summary: Queue a job of a configured action.
      security: [{token: []}]
      requestBody:
        required: true
        content:
          application/json:
            schema:
              type: object
              additionalProperties: false
              required: [action, subject]
              properties:
                action: {type: string}
                subject: {type: string}
                input: {description: Any JSON.}
                again: {type: boolean, description: Run once more after a namesake rather than be refused.}
                priority: {type: integer}
                pool: {type: string}
      responses:
        "201": {$ref: "#/components/responses/Job"}
        default: {$ref: "#/components/responses/Error"}

  /v1/jobs/history:
    get:
      operationId: listHistory
      summary: Finished jobs, latest first.
      parameters:
        - {name: action, in: query, description: Only jobs of this action., schema: {type: string}}
        - {name: subject, in: query, description: Only jobs with this subject., schema: {type: string}}
        - {name: state, in: query, description: Only jobs in this state., schema: {type: string}}
        - {name: name, in: query, description: Only jobs of this name., schema: {type: string}}
        - {name: limit, in: query, description: The most to give., schema: {type: integer, minimum: 1, default: 1000}}
      responses:
        "200": {$ref: "#/components/responses/Jobs"}
        default: {$ref: "#/components/responses/Error"}

  /v1/jobs/{job}:
    get:
      operationId: getJob
      summary: One job, finished or not.
      parameters:
        - {name: job, in: path, required: true, description: An id or a name., schema: {type: string}}
      responses:
        "200": {$ref: "#/components/responses/Job"}
        default: {$ref: "#/components/responses/Error"}

  /v1/jobs/{job}/cancel:
    post:
      operationId: cancelJob
      summary: End a waiting job, or have a running one stopped.
      security: [{token: []}]
      parameters:
        - {name: job, in: path, required: true, description: An id or a name., schema: {type: string}}
      responses:
        "200": {$ref: "#/components/responses/Job"}
        default: {$ref: "#/components/responses/Error"}
  /v1/jobs/{job}/retry:
    post:
      operationId: retryJob
      summary: Submit a failed or cancelled job again, under a new id, or make one that waits for a retry due at once.
      security: [{token: []}]
      parameters:
        - {name: job, in: path, required: true, description: An id or a name., schema: {type: string}}
      responses:
        "200": {$ref: "#/components/responses/Job"}
        default: {$ref: "#/components/responses/Error"}

  /v1/jobs/claim:
    post:
      operationId: claimJob
      summary: Take the next job of these external actions for which its pool has room.
      description: If the store fails during the wait, the connection is cut. Up to 1,000 workers may wait at once.
      security: [{token: []}]
      requestBody:
        required: true
        content:
          application/json:
            schema:
              type: object
              additionalProperties: false
              required: [actions, worker]
              properties:
                actions: {type: array, minItems: 1, items: {type: string}}
                worker: {type: string, description: The name that the job will show.}
                wait: {type: [number, string], default: 0, description: How long to wait for a job. At most 5 minutes.}
                lease: {type: [number, string], description: From a second to a day. By default `jobs.lease`.}
      responses:
        "200":
          description: The claim. If there is no job, `job` is null and the rest is left out.
          content:
            application/json:
              schema:
                type: object
                required: [job]
                properties:
                  job: {oneOf: [{$ref: "#/components/schemas/Job"}, {type: "null"}]}
                  token: {type: string, description: Tells this attempt from all others.}
                  lease: {type: number, description: Seconds for which the claim lasts without a renewal.}
        default: {$ref: "#/components/responses/Error"}

  /v1/jobs/{job}/renew:
    post:
      operationId: renewJob
      summary: Keep a claim. Release the job if the answer has `cancel_requested`.
      description: A claim that has lapsed or ended gets 409 `claim_lost`, and changes nothing.
      security: [{token: []}]
      parameters:
        - {name: job, in: path, required: true, description: The job's id., schema: {type: string}}
      requestBody:
        required: true
        content:
          application/json:
            schema:
              type: object
              additionalProperties: false
              required: [token]
              properties:
                token: {type: string, description: The claim's.}
                message: {type: string, description: Becomes the job's message. Cut to 4096 characters.}
                progress: {type: number, minimum: 0, maximum: 100}
      responses:
        "200": {$ref: "#/components/responses/Job"}
        default: {$ref: "#/components/responses/Error"}

  /v1/jobs/{job}/complete:
    post:
      operationId: completeJob
      summary: End a claimed job as a success. A repeat gives the same answer.
      description: A claim that has lapsed or ended gets 409 `claim_lost`, and changes nothing.
      security: [{token: []}]
      parameters:
        - {name: job, in: path, required: true, description: The job's id., schema: {type: string}}
      requestBody:
        required: true
        content:
          application/json:
            schema:
              type: object
              additionalProperties: false
              required: [token]
              properties:
                token: {type: string, description: The claim's.}
                message: {type: string, description: Becomes the job's message. Cut to 4096 characters.}
      responses:
        "200": {$ref: "#/components/responses/Job"}
        default: {$ref: "#/components/responses/Error"}

  /v1/jobs/{job}/fail:
    post:
      operationId: failJob
      summary: End a claimed job as an error, or queue it again if it has retries left.
      description: A claim that has lapsed or ended gets 409 `claim_lost`, and changes nothing.
      security: [{token: []}]
      parameters:
        - {name: job, in: path, required: true, description: The job's id., schema: {type: string}}
      requestBody:
        required: true
        content:
          application/json:
            schema:
              type: object
              additionalProperties: false
              required: [token, message]
              properties:
                token: {type: string, description: The claim's.}
                message: {type: string, description: Becomes the job's message. Cut to 4096 characters.}
                final: {type: boolean, description: Do not retry it.}
      responses:
        "200": {$ref: "#/components/responses/Job"}
        default: {$ref: "#/components/responses/Error"}

  /v1/jobs/{job}/release:
    post:
      operationId: releaseJob
      summary: Give a claimed job back without using up an attempt.
      description: A claim that has lapsed or ended gets 409 `claim_lost`, and changes nothing.
      security: [{token: []}]
      parameters:
        - {name: job, in: path, required: true, description: The job's id., schema: {type: string}}
      requestBody:
        required: true
        content:
          application/json:
            schema:
              type: object
              additionalProperties: false
              required: [token]
              properties:
                token: {type: string, description: The claim's.}
      responses:
        "200": {$ref: "#/components/responses/Job"}
        default: {$ref: "#/components/responses/Error"}

  /v1/reconcilers:
    get:
      operationId: listReconcilers
      summary: Each reconciler's queue in this process, and its failing keys. A daemon with no control layer answers 404.
      parameters:
        - {name: name, in: query, description: Only this reconciler., schema: {type: string}}
        - name: limit
          in: query
          description: How many failing keys to give for each, those that have failed longest first.
          schema: {type: integer, minimum: 0, maximum: 1000, default: 20}
      responses:
        "200":
          description: The reconcilers.
          content:
            application/json:
              schema:
                type: object
                required: [items]
                properties:
                  items: {type: array, items: {$ref: "#/components/schemas/Reconciler"}}
        default: {$ref: "#/components/responses/Error"}

  /v1/pools:
    get:
      operationId: listPools
      summary: Every pool, each before its children.
      parameters:
        - {name: path, in: query, description: Only the pool at this path., schema: {type: string}}
        - {name: parent, in: query, description: Only the direct children of this pool., schema: {type: string}}
      responses:
        "200": {$ref: "#/components/responses/Pools"}
        default: {$ref: "#/components/responses/Error"}
    post:
      operationId: createPool
      summary: Add a pool.
      security: [{token: []}]
      requestBody:
        required: true
        content:
          application/json:
            schema:
              type: object
              additionalProperties: false
              required: [path, resources]
              properties:
                path: {type: string}
                resources: {$ref: "#/components/schemas/Resources"}
                controller_limit: {type: [number, "null"], minimum: 0, maximum: 100}
                policy: {type: string, enum: [PriorityFIFO]}
      responses:
        "201": {$ref: "#/components/responses/Pool"}
        default: {$ref: "#/components/responses/Error"}

  /v1/pools/{pool}:
    get:
      operationId: getPool
      summary: One pool.
      parameters:
        - {name: pool, in: path, required: true, description: An id or a percent-encoded path., schema: {type: string}}
      responses:
        "200": {$ref: "#/components/responses/Pool"}
        default: {$ref: "#/components/responses/Error"}
    patch:
      operationId: updatePool
      summary: Replace the parts of a pool that are given.
      security: [{token: []}]
      parameters:
        - {name: pool, in: path, required: true, description: An id or a percent-encoded path., schema: {type: string}}
      requestBody:
        required: true
        content:
          application/json:
            schema:
              type: object
              additionalProperties: false
              properties:
                name: {type: string}
                resources: {$ref: "#/components/schemas/Resources"}
                controller_limit: {type: [number, "null"], minimum: 0, maximum: 100}
                capacity: {$ref: "#/components/schemas/Amounts"}
                version: {type: integer, description: Refuse if the pool is no longer at this version.}
                force: {type: boolean, description: Waive the rules on amounts.}
      responses:
        "200": {$ref: "#/components/responses/Pool"}
        default: {$ref: "#/components/responses/Error"}
    delete:
      operationId: deletePool
      summary: Remove a leaf that has no jobs.
      security: [{token: []}]
      parameters:
        - {name: pool, in: path, required: true, description: An id or a percent-encoded path., schema: {type: string}}
      responses:
        "200": {$ref: "#/components/responses/Done"}
        default: {$ref: "#/components/responses/Error"}

components:
  securitySchemes:
    token: {type: http, scheme: bearer}

  parameters:
    kind:
      name: kind
      in: query
      description: The kinds, also separated by commas. All of them by default.
      schema: {type: array, items: {type: string}}
    at:
      name: at
      in: query
      description: >-
        Answer from history, as things stood at this time: RFC 3339, an age such as `90m`, or `03:00` in the daemon's zone.
        For a later page, send the `at` of the first. A watch gives the state, and ends after `synced`.
      schema: {type: string}
    since: {name: since, in: query, description: "Where the span begins, written as `at` is.", schema: {type: string}}
    until: {name: until, in: query, description: Where the span ends; by default now., schema: {type: string}}
    values: {name: values, in: query, description: Give each item's `old` and `new`., schema: {type: boolean, default: true}}
    source: {name: source, in: query, description: The name of a source., schema: {type: string}}
    scope:
      name: scope
      in: query
      description: A namespace, or a model by its UUID or as `[SOURCE:][OWNER/]NAME`.
      schema: {type: string}
    name: {name: name, in: query, description: The exact name., schema: {type: string}}
    labels: {name: labels, in: query, description: A Kubernetes label selector., schema: {type: string}}
    where:
      name: where
      in: query
      description: "`path=value` or `path!=value`. All must hold."
      schema: {type: array, items: {type: string}}
    expr:
      name: expr
      in: query
      description: A CEL expression over the entity's fields, `self` and `now`. All must be true.
      schema: {type: array, maxItems: 16, items: {type: string, maxLength: 4096}}

  responses:
    Job:
      description: A job.
      content:
        application/json:
          schema: {$ref: "#/components/schemas/Job"}
    Jobs:
      description: Some jobs.
      content:
        application/json:
          schema:
            type: object
            required: [more, items]
            properties:
              more: {type: boolean, description: The limit left some out.}
              items: {type: array, items: {$ref: "#/components/schemas/Job"}}
    Pool:
      description: A pool.
      content:
        application/json:
          schema: {$ref: "#/components/schemas/Pool"}
    Pools:
      description: Some pools.
      content:
        application/json:
          schema:
            type: object
            required: [items]
            properties:
              items: {type: array, items: {$ref: "#/components/schemas/Pool"}}
    Done:
      description: It is done.
      content:
        application/json:
          schema: {type: object}
    Text:
      description: Lines of text.
      content:
        text/plain:
          schema: {type: string}
    Error:
      description: A refusal or a failure.
      content:
        application/json:
          schema: {$ref: "#/components/schemas/Error"}

  schemas:
    Error:
      description: |
        | Status | Code | Cause |
        |---|---|---|
        | 400 | `bad_query` | An unknown, repeated or malformed parameter, or an unknown kind, source or field |
        | 400 | `bad_request`, `bad_body` | Not valid HTTP, or not valid JSON |
        | 401 | `unauthorized` | No token, or a wrong one |
        | 403 | `forbidden`, `foreign_host` | The caller may not do this, or the `Host` header is not allowed |
        | 404, 405 | `not_found`, `bad_method` | No such route, or not with this method |
        | 413, 431 | `too_large` | The body or the head is past its limit |
        | 500 | `internal` | A bug; the log has the traceback |
        | 503 | `not_ready`, `stale`, `busy`, `closed` | Try again; `Retry-After` is set |
      type: object
      required: [error]
      properties:
        error:
          type: object
          required: [code, message]
          properties:
            code: {type: string, description: For programs.}
            message: {type: string, description: For people.}
            parameter: {type: string, description: What a bad query got wrong.}
            problem: {type: string, description: What is wrong with that parameter.}
            feeds: {type: array, items: {type: string}, description: "What a read that is not ready waits for, as SOURCE/FEED."}

    Amounts: {type: object, description: By kind of resource., additionalProperties: {type: number}}

    Resources:
      type: object
      description: A pool's terms, by kind of resource.
      additionalProperties:
        type: object
        properties:
          reservation: {type: number, default: 0}
          limit: {type: [number, "null"], description: Null stands for the parent's limit.}
          share: {type: number, default: 1}
          static: {type: boolean, default: false}

    Pool:
      type: object
      required: [id, name, path, parent, children, version, resources, allocation, demand, entitlement]
      properties:
        id: {type: string}
        name: {type: string}
        path: {type: string}
        parent: {type: [string, "null"]}
        children: {type: array, items: {type: string}}
        version: {type: integer}
        resources: {$ref: "#/components/schemas/Resources"}
        controller_limit: {type: [number, "null"]}
        policy: {type: string}
        allocation: {$ref: "#/components/schemas/Amounts"}
        demand: {$ref: "#/components/schemas/Amounts"}
        entitlement: {$ref: "#/components/schemas/Amounts"}

    Reconciler:
      type: object
      description: The counts are of keys. They are null unless it runs in this process.
      required: [name, kind, state, reason, waiting, running, scheduled, held, held_for, failing, failing_keys]
      properties:
        name: {type: string}
        kind: {type: string}
        state: {type: string, enum: [starting, standby, running]}
        reason: {type: [string, "null"], description: Why it does not run here.}
        waiting: {type: [integer, "null"], description: For a worker.}
        running: {type: [integer, "null"]}
        scheduled: {type: [integer, "null"], description: For a retry or a requeue.}
        held: {type: [integer, "null"], description: Until their data is live.}
        held_for: {type: array, items: {type: string}, description: Up to ten reasons.}
        failing: {type: [integer, "null"], description: "Whose last pass failed, or whose object can't be read. It counts all, whatever the limit."}
        failing_keys:
          type: array
          items:
            type: object
            required: [source, kind, scope, name, error, failures, since, state, next_try]
            properties:
              source: {type: string}
              kind: {type: string}
              scope: {type: string}
              name: {type: string}
              error: {type: string, description: That of the last pass.}
              failures: {type: integer, description: How many tries in a row have failed.}
              since: {type: string, format: date-time}
              state:
                type: string
                enum: [running, waiting, held, scheduled, terminal]
                description: A terminal key runs again only when something wakes it.
              next_try: {type: [string, "null"], format: date-time, description: Null unless it is scheduled.}

    Job:
      type: object
      required: [id, name, action, subject, state, pool, attempts, submitted_at]
      properties:
        id: {type: string}
        name: {type: string}
        action: {type: string}
        subject: {type: string}
        input: {description: What was submitted.}
        state: {type: string, enum: [pending, working, success, warning, error, cancelled]}
        pool: {type: string}
        needs: {$ref: "#/components/schemas/Amounts"}
        priority: {type: integer}
        attempts: {type: integer}
        retries: {type: integer, description: How often it has been queued again after a run that failed.}
        retry_at: {type: [string, "null"], format: date-time, description: When it is tried again.}
        worker: {type: [string, "null"]}
        cancel_requested: {type: boolean}
        after: {type: [string, "null"], description: The id of the namesake that it waits for.}
        progress: {type: number, minimum: 0, maximum: 100}
        message: {type: string}
        errors: {type: array, items: {type: string}}
        warnings: {type: array, items: {type: string}}
        submitted_at: {type: string, format: date-time}
        started_at: {type: [string, "null"], format: date-time}
        finished_at: {type: [string, "null"], format: date-time}
        trigger: {type: [string, "null"], description: The name of the trigger that queued it.}
        entity:
          type: [object, "null"]
          description: The key of the entity that the trigger fired for.
          properties:
            source: {type: string}
            kind: {type: string}
            scope: {type: string}
            name: {type: string}

    State: {type: string, enum: [starting, syncing, live, stale]}

    Source:
      type: object
      description: Its state is the worst among the feeds that it cannot do without.
      required: [name, state, required, feeds]
      properties:
        name: {type: string}
        state: {$ref: "#/components/schemas/State"}
        required: {type: boolean}
        feeds: {type: array, items: {$ref: "#/components/schemas/Feed"}}

    Feed:
      type: object
      required: [name, state, required, last_contact, restarts, error]
      properties:
        name: {type: string}
        state: {$ref: "#/components/schemas/State"}
        required: {type: boolean, description: Whether it can fail /readyz.}
        last_contact: {type: [string, "null"], format: date-time, description: When the upstream last answered.}
        restarts: {type: integer}
        error: {type: [string, "null"], description: "Why it last failed, until it is live again."}
        warning: {type: [string, "null"], description: A problem that leaves the data live.}
        stale_for: {type: [number, "null"], description: Seconds since it was last live.}
        received: {type: [integer, "null"], description: Items so far of the snapshot under way.}
        undecodable:
          type: object
          description: Why each undecodable item (up to 100) could not be read.
          additionalProperties: {type: string}

    Summaries:
      type: object
      required: [revision, stale, incomplete, items]
      properties:
        at: {type: string, format: date-time, description: The past moment that this is about. Absent for the present.}
        revision: {type: string}
        stale: {type: boolean}
        incomplete: {type: array, items: {type: string}}
        items: {type: array, items: {$ref: "#/components/schemas/Summary"}}

    Summary:
      type: object
      required: [source, uuid, name, status, messages, stale, hash]
      properties:
        source: {type: string}
        uuid: {type: string}
        stale: {type: boolean}
        controller: {type: string}
        owner: {type: [string, "null"]}
        name: {type: string}
        admins: {type: [array, "null"], items: {type: string}}
        status: {type: string, enum: [red, yellow, green]}
        messages:
          type: array
          description: One for each unit or machine in trouble.
          items:
            type: object
            required: [agent, status, message]
            properties: {agent: {type: string}, status: {type: string}, message: {type: string}}
        annotations: {type: [object, "null"], additionalProperties: {type: string}}
        cloud: {type: [string, "null"]}
        region: {type: [string, "null"]}
        credential: {type: [string, "null"], description: The name of the cloud credential.}
        machine_count: {type: integer, description: Without containers.}
        container_count: {type: integer}
        application_count: {type: integer}
        unit_count: {type: integer}
        relation_count: {type: integer}
        hash: {type: string, description: "Changes with every field but source, controller and stale."}

    Report:
      type: object
      required: [revision, stale, incomplete, models]
      properties:
        revision: {type: string}
        stale: {type: boolean}
        incomplete: {type: array, items: {type: string}}
        models:
          type: object
          description: By UUID, or by `SOURCE:UUID` where an earlier source has the same model.
          additionalProperties:
            type: object
            required: [source, name, life, stale, branch-count, applications, units, machines, relations, charms]
            properties:
              source: {type: string}
              name: {type: string}
              life: {type: [string, "null"]}
              stale: {type: boolean}
              branch-count: {type: integer}
              applications: {type: object}
              units: {type: object}
              machines: {type: object}
              relations: {type: object}
              charms: {type: object}

    Page:
      type: object
      required: [revision, stale, incomplete, total, continue, items]
      properties:
        at: {type: string, format: date-time, description: The past moment that this is about. Absent for the present.}
        revision: {type: string, description: The items are at least this new.}
        stale: {type: boolean, description: Some of it comes from a feed that is not live.}
        narrowed: {type: array, items: {type: string}, description: What the sources leave out on purpose.}
        incomplete:
          type: array
          description: >-
            The feeds that are left out because they have never synced, and the polled models that can't see the kind; then
            each entity that is unknown, with the cause.
          items: {type: string}
        warnings: {type: array, items: {type: string}, description: Paths that may be misspelt. Absent if there are none.}
        total: {type: integer, description: "How many entities match, over all pages."}
        continue: {type: [string, "null"], description: Null on the last page.}
        items: {type: array, items: {$ref: "#/components/schemas/Entity"}}

    Entity:
      type: object
      required: [source, kind, scope, scope_name, name, value]
      properties:
        source: {type: string}
        kind: {type: string}
        scope: {type: string}
        scope_name: {type: string, description: A model's `OWNER/NAME`; otherwise the scope itself.}
        name: {type: string}
        value: {description: "The entity, with its secrets redacted."}

    History:
      type: object
      required: [since, until, gaps, incomplete, narrowed, continue, items]
      properties:
        since: {type: string, format: date-time}
        until: {type: string, format: date-time}
        gaps: {type: array, items: {$ref: "#/components/schemas/Gap"}, description: "Those of the whole span, oldest first."}
        incomplete: {type: array, items: {type: string}, description: Why changes may be missing that no gap accounts for.}
        narrowed: {type: array, items: {type: string}, description: What history or the sources leave out on purpose.}
        items: {type: array, items: {$ref: "#/components/schemas/Change"}}
        continue: {type: [string, "null"], description: Null on the last page.}

    Diff:
      type: object
      required: [since, until, gaps, incomplete, narrowed, stale, counts, omitted, items]
      properties:
        since: {type: string, format: date-time}
        until: {type: string, format: date-time}
        gaps: {type: array, items: {$ref: "#/components/schemas/Gap"}, description: "Those of the whole span, oldest first."}
        incomplete: {type: array, items: {type: string}, description: Why changes may be missing that no gap accounts for.}
        narrowed: {type: array, items: {type: string}, description: What history or the sources leave out on purpose.}
        items: {type: array, items: {$ref: "#/components/schemas/Change"}}
        stale: {type: boolean, description: An end of the span lies in a gap.}
        counts: {type: object, additionalProperties: {type: integer}, description: "Entities by `type`, listed or not."}
        omitted: {type: integer, description: How many entities the limits left out.}

    Gap:
      type: object
      required: [start, end, feed, reason]
      properties:
        start: {type: string, format: date-time}
        end: {type: [string, "null"], format: date-time, description: Null if it lasts to the end of the span.}
        feed: {type: [string, "null"], description: The feed that was not live; null if nothing at all was recorded.}
        reason: {type: string}

    Change:
      type: object
      required: [source, kind, scope, scope_name, name, type, after, changes, cells]
      properties:
        source: {type: string}
        kind: {type: string}
        scope: {type: string}
        scope_name: {type: string}
        name: {type: string}
        type:
          type: string
          description: >-
            What is `found` was there when history first looked. In place of `updated`, a diff has `changed`, `replaced`
            (removed and added again), `transient` (came and went), `reverted` (changed back) and `touched` (only bookkeeping).
          enum: [found, added, updated, removed, forgotten, changed, replaced, transient, reverted, touched]
        time: {type: string, format: date-time, description: When the cache saw it. Not in a diff.}
        after: {type: [string, "null"], format: date-time, description: "If a resync found it: the earliest that it may have happened."}
        first: {type: string, format: date-time, description: "In a diff: the time of the entity's first change."}
        last: {type: string, format: date-time, description: "In a diff: the time of its last."}
        count: {type: integer, description: "In a diff: how many changes it had."}
        changes:
          type: array
          description: The fields that differ, each with `path`, `old` and `new`. For `reverted`, how it first changed.
          items: {type: object}
        cells: {type: object, additionalProperties: {type: string}, description: "For what came or went: its columns, by heading."}
        old: {description: "The value before, redacted; null if there was none."}
        new: {description: "The value after, redacted; null if there is none."}
