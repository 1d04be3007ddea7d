-- A store with schema version 1. Every release must read it: never regenerate it.
PRAGMA application_id = 1668772724;
PRAGMA user_version = 1;
BEGIN TRANSACTION;
CREATE TABLE deletions (version INTEGER PRIMARY KEY, kind TEXT NOT NULL, name TEXT NOT NULL);
INSERT INTO "deletions" VALUES(4,'page','old');
CREATE TABLE log (head INTEGER NOT NULL, tail INTEGER NOT NULL);
INSERT INTO "log" VALUES(5,0);
CREATE TABLE owners (owner_uid TEXT NOT NULL, kind TEXT NOT NULL, name TEXT NOT NULL, PRIMARY KEY (owner_uid, kind, name)) WITHOUT ROWID;
INSERT INTO "owners" VALUES('19c58980-2eab-44b2-beb0-7ff310cefc5b','page','shop/home');
CREATE TABLE records (version INTEGER PRIMARY KEY, kind TEXT NOT NULL, name TEXT NOT NULL, uid TEXT NOT NULL, body TEXT NOT NULL, UNIQUE (kind, name));
INSERT INTO "records" VALUES(2,'page','shop/home','1bd2e047-c8f0-4865-97b5-409e28c0347f','{"kind":"page","name":"shop/home","uid":"","version":0,"generation":1,"labels":{},"spec":{},"status":{},"owners":[{"kind":"site","name":"shop","uid":"19c58980-2eab-44b2-beb0-7ff310cefc5b","controller":true}],"finalizers":[],"created_at":1798187363.6891937,"deleted_at":null}');
INSERT INTO "records" VALUES(5,'site','shop','19c58980-2eab-44b2-beb0-7ff310cefc5b','{"kind":"site","name":"shop","uid":"19c58980-2eab-44b2-beb0-7ff310cefc5b","version":1,"generation":2,"labels":{"team":"web"},"spec":{"size":2},"status":{"ready":true},"owners":[],"finalizers":["example.com/drain"],"created_at":1798187363.6867888,"deleted_at":null}');
COMMIT;
