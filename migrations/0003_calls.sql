-- Restoring an older backup can leave this table in place, with rows of versions that are gone.
DROP TABLE IF EXISTS calls;

-- The versions that a version's program calls. A callee is stored before its caller, and cannot go while that stays.
CREATE TABLE calls (
    model          TEXT   NOT NULL,
    version        BIGINT NOT NULL,
    callee         TEXT   NOT NULL,
    callee_version BIGINT NOT NULL,
    PRIMARY KEY (model, version, callee, callee_version),
    FOREIGN KEY (model, version) REFERENCES versions (model, version) ON DELETE CASCADE,
    FOREIGN KEY (callee, callee_version) REFERENCES versions (model, version)
);
CREATE INDEX calls_by_callee ON calls (callee, callee_version);
