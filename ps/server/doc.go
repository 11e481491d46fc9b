// Package server serves one share of a job's dense and sparse tables, and saves
// and loads them together with the job's other servers. Trainers reach it
// through package client.
//
// Training happens in a session, which begins with every server at one
// checkpoint and is named in every call. A restarted server has no session, and
// a restarted trainer ends the current one, so nobody can train on a mixture of
// old and new state. Server 0 is the leader: it starts sessions and saves on all
// servers at once. Each server is one rank of the checkpoint.
//
// In a job with no sync table a trainer may instead rejoin, which takes over its
// rank in the running session.
//
// A change that is retried is applied once, and a checkpoint holds every server
// or none.
//
// A server has three sides, each a gRPC service. The files named leader are server
// 0 directing the others. Those named member are what every server does when
// directed. tables_service.go answers trainers.
package server
