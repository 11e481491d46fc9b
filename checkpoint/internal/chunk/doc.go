// Package chunk owns a checkpoint's bytes. It cuts each file into checksummed chunks
// on the way out, compresses them or leaves out those that are stored already, and
// reverses all that on the way in. It knows nothing of numbers, claims or ranks.
//
// Every byte that a [File] returns has matched its checksum. Missing or wrong bytes
// are ErrCorrupt; trouble in reaching them never is.
package chunk

// ParallelFiles is how many whole files one operation writes or streams at once.
const ParallelFiles = 8
