-- SQLite cannot change a check, so the column is replaced. A role that a release does not know opens nothing.
ALTER TABLE api_keys RENAME COLUMN role TO checked_role;
ALTER TABLE api_keys ADD COLUMN role TEXT NOT NULL DEFAULT '';
UPDATE api_keys SET role = checked_role;
ALTER TABLE api_keys DROP COLUMN checked_role;

-- Null for a key that never expires.
ALTER TABLE api_keys ADD COLUMN expires_at BIGINT;
-- JSON: {"requests_per_minute", "tokens_per_minute", "concurrent_requests"}, each of which may be absent.
ALTER TABLE api_keys ADD COLUMN limits TEXT NOT NULL DEFAULT '{}';

-- Restoring an older backup can leave this table in place.
DROP TABLE IF EXISTS uploads;

-- Uploads that were answered with 202, so that any replica can say how they ended. Old rows are deleted.
CREATE TABLE uploads (
    id         TEXT   NOT NULL PRIMARY KEY,
    model      TEXT   NOT NULL,
    -- JSON, once it has ended.
    outcome    TEXT,
    -- Its server renews this until then.
    renewed_at BIGINT NOT NULL
);
