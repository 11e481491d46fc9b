// Package convert reads checkpoints for the commands export, diff, show and lookup. It writes
// to none of them.
//
// Each file is named for the command that it serves, except that the arrays files show any
// part as named arrays to all. The tests of packages importer and weights are here too,
// since they export what they have imported.
package convert
