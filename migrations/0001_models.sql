-- One schema for Postgres and SQLite, so columns are only BIGINT, TEXT and BYTEA.
-- Times are milliseconds since the Unix epoch. Digests are "sha256:" and 64 hex digits.
-- An applied migration is checksummed: never edit this file, add another.

-- One row. Every change to the catalog first raises the revision, and so holds this row's lock until it commits:
-- changes commit in revision order, and a replica that has read revision N has missed nothing up to N.
CREATE TABLE catalog (
    id            BIGINT NOT NULL PRIMARY KEY CHECK (id = 1),
    revision      BIGINT NOT NULL,
    -- The revision when a key was last added or revoked.
    keys_revision BIGINT NOT NULL
);
INSERT INTO catalog (id, revision, keys_revision) VALUES (1, 0, 0);

-- Programs and their files, stored once by content. A blob is 'staging' while its chunks arrive, 'sealed' once it
-- is whole, and 'dropped' while its chunks are deleted. Only a sealed blob has a digest, and versions refer to
-- digests, so foreign keys keep a partial blob from being used and a used blob from being dropped.
CREATE TABLE blobs (
    id           TEXT   NOT NULL PRIMARY KEY,
    state        TEXT   NOT NULL CHECK (state IN ('staging', 'sealed', 'dropped')),
    digest       TEXT   UNIQUE,
    size_bytes   BIGINT NOT NULL CHECK (size_bytes >= 0),
    -- Until then an upload may need the blob, though no version refers to it.
    leased_until BIGINT NOT NULL,
    CHECK ((state = 'sealed') = (digest IS NOT NULL))
);

-- Chunks are found by offset, so their size is no part of the format.
CREATE TABLE blob_chunks (
    blob_id    TEXT   NOT NULL REFERENCES blobs (id) ON DELETE CASCADE,
    start_byte BIGINT NOT NULL CHECK (start_byte >= 0),
    data       BYTEA  NOT NULL,
    PRIMARY KEY (blob_id, start_byte)
);

-- A row outlives its versions: it keeps numbers from being reused, and tells replicas of the deletion.
CREATE TABLE models (
    name         TEXT   NOT NULL PRIMARY KEY,
    last_version BIGINT NOT NULL,
    -- The catalog's revision when this model last changed.
    revision     BIGINT NOT NULL
);
CREATE INDEX models_by_revision ON models (revision);

-- Rows are inserted and deleted, never updated.
CREATE TABLE versions (
    model          TEXT   NOT NULL REFERENCES models (name),
    version        BIGINT NOT NULL CHECK (version >= 1),
    program_digest TEXT   NOT NULL REFERENCES blobs (digest),
    -- Covers the program and its files with their names.
    content_digest TEXT   NOT NULL,
    -- JSON: the settings that differ from their defaults, with sorted keys, so equal settings are equal text.
    settings       TEXT   NOT NULL,
    -- JSON: {"inputs": [{"name", "datatype", "shape"}], "outputs": [...]}.
    signature      TEXT   NOT NULL,
    created_at     BIGINT NOT NULL,
    PRIMARY KEY (model, version)
);
CREATE INDEX versions_by_program ON versions (program_digest);
CREATE INDEX versions_by_content ON versions (content_digest);

CREATE TABLE version_files (
    model   TEXT   NOT NULL,
    version BIGINT NOT NULL,
    name    TEXT   NOT NULL,
    digest  TEXT   NOT NULL REFERENCES blobs (digest),
    PRIMARY KEY (model, version, name),
    FOREIGN KEY (model, version) REFERENCES versions (model, version) ON DELETE CASCADE
);
CREATE INDEX version_files_by_digest ON version_files (digest);

-- Shares of the requests that name no version. A model with no rows here sends them all to its newest version.
CREATE TABLE traffic (
    model   TEXT   NOT NULL,
    version BIGINT NOT NULL,
    weight  BIGINT NOT NULL CHECK (weight BETWEEN 0 AND 4294967295),
    PRIMARY KEY (model, version),
    FOREIGN KEY (model, version) REFERENCES versions (model, version)
);

-- Revoking a key deletes its row.
CREATE TABLE api_keys (
    id         TEXT   NOT NULL PRIMARY KEY,
    name       TEXT   NOT NULL,
    role       TEXT   NOT NULL CHECK (role IN ('infer', 'deploy', 'admin')),
    -- JSON: a list of patterns for model names.
    models     TEXT   NOT NULL,
    -- SHA-256 of the key. A key has 256 random bits, so neither salt nor a slow hash would add anything.
    hash       BYTEA  NOT NULL,
    created_at BIGINT NOT NULL
);

-- A cache: any row may be deleted at any time. A plan goes when no version has its content, or when it is old and
-- from another build of the compiler.
CREATE TABLE plans (
    cache_key      TEXT   NOT NULL PRIMARY KEY,
    content_digest TEXT   NOT NULL,
    compiler_build TEXT   NOT NULL,
    created_at     BIGINT NOT NULL,
    data           BYTEA  NOT NULL
);

-- The last three tables are only used on Postgres, and their times are on its clock. Each row's process renews it, and
-- a row that has expired counts for nothing.
CREATE TABLE nodes (
    id         TEXT   NOT NULL PRIMARY KEY,
    -- JSON: [{"kind", "name"}].
    devices    TEXT   NOT NULL,
    expires_at BIGINT NOT NULL
);

CREATE TABLE sidecars (
    -- Derived from the cluster's secret, so that a sidecar with another one sees none of these.
    cluster     TEXT   NOT NULL,
    address     TEXT   NOT NULL,
    incarnation BIGINT NOT NULL,
    -- The server that is attached. Either may start first, so this is no foreign key.
    node        TEXT,
    -- How many sidecars it hears.
    reach       BIGINT NOT NULL,
    expires_at  BIGINT NOT NULL,
    PRIMARY KEY (cluster, address)
);

-- Never deleted, so that a term is never used twice.
CREATE TABLE leaders (
    cluster     TEXT   NOT NULL PRIMARY KEY,
    address     TEXT   NOT NULL,
    incarnation BIGINT NOT NULL,
    -- Rises whenever the holder changes, and fences the groups that an earlier one formed.
    term        BIGINT NOT NULL,
    expires_at  BIGINT NOT NULL
);
