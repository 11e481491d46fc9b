// Package client is a trainer's connection to a job's parameter servers, over
// gRPC or within one process. It routes keys and dense ranges to their servers,
// merges duplicate keys, and retries broken connections without applying any
// call twice.
//
// A trainer calls [Client.Load], trains from the status it returns, and starts
// over when any call fails with [ErrInterrupted]. In a job with no sync table
// it may call [Client.Rejoin] instead, which rolls nothing back. [Client.Track]
// adds its own state to the checkpoints.
//
// A change that may have reached only some servers ends the client's session, so
// that every later call fails and the half is never saved.
package client
