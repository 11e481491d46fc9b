// Package checkpoint saves and loads numbered, atomically committed checkpoints.
//
// A trainer opens a [Saver], calls [Saver.LoadCheckpoint] once and
// [Saver.SaveCheckpoint] now and then, or lets a [Loop] make both calls. Its state
// is a list of [Part] values, each a [Snapshotter]. A [Policy] says which checkpoints
// to keep, and [Options] can add ranks, a local cache and saves to memory. Tools that only read or
// tidy up a root use a [Store].
//
// A save that returns nil is durable. Whenever a save is cut short, a later load
// finds either the previous checkpoint or the new one, whole. Every byte is
// checksummed, and a load falls back past damage, but past nothing else.
//
// The writer that opened a root last owns it: earlier ones get [ErrFenced].
package checkpoint

// Each operation is told from top to bottom in one file: open.go, save.go, load.go,
// prune.go, rollback.go and copy.go. The keep rules are in policy.go, and capture.go is the
// first stage of a save. The machinery that they call lies in internal/, where
// ledger is the commit protocol, upload the cache's tier and meeting the Loop's agreement.
