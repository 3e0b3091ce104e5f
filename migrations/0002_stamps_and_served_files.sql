-- These tables have no foreign keys and may exist already, since restoring an older backup can leave them in place.

-- A random stamp for each of the catalog's recent revisions. A database that is restored counts through the same
-- revisions again, but with other stamps. A revision that an earlier release wrote has no row.
CREATE TABLE IF NOT EXISTS revision_stamps (
    revision BIGINT NOT NULL PRIMARY KEY,
    stamp    BIGINT NOT NULL
);

-- What `serve NAME=FILE` has been given, so that it can tell a restart from a change of the file. A row outlives the
-- version and the model. The highest revision is the last that was given.
CREATE TABLE IF NOT EXISTS served_files (
    model          TEXT   NOT NULL,
    content_digest TEXT   NOT NULL,
    revision       BIGINT NOT NULL,
    PRIMARY KEY (model, content_digest)
);

-- Any version that is stored by now may have been the last file.
INSERT INTO served_files (model, content_digest, revision)
SELECT DISTINCT model, content_digest, 0 FROM versions WHERE TRUE
ON CONFLICT DO NOTHING;

-- So may any that is deleted by now, and its content is not known.
CREATE TABLE IF NOT EXISTS unrecorded_deletions (
    model         TEXT NOT NULL PRIMARY KEY,
    -- When the version after the last of them was stored. Null if there is none.
    stored_before BIGINT
);

INSERT INTO unrecorded_deletions (model, stored_before)
SELECT m.name,
       (SELECT MAX(v.created_at) FROM versions v
        WHERE v.model = m.name
          AND NOT EXISTS (SELECT 1 FROM versions p WHERE p.model = m.name AND p.version = v.version - 1)
          AND EXISTS (SELECT 1 FROM versions l WHERE l.model = m.name AND l.version = m.last_version))
FROM models m
WHERE m.last_version > (SELECT COUNT(*) FROM versions v WHERE v.model = m.name)
ON CONFLICT DO NOTHING;
