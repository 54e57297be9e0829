-- Runs once, when the volume is new. The image has already made the database `temporal`.
CREATE DATABASE temporal_visibility;
CREATE ROLE bide LOGIN PASSWORD 'bide';
CREATE DATABASE bide OWNER bide;
