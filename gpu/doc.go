// Package gpu trains the embeddings of one pass over the data where they are
// quickest to reach, and then returns them to a parameter server.
//
// A trainer announces a pass's keys with [Cache.QueuePass], usually while the
// pass before it trains. [Cache.BeginPass] fetches their rows,
// [Cache.PullSparse] and [Cache.PushSparseGrad] train them without touching the
// table, and [Cache.EndPass] writes back those that changed.
//
// The rows live in main memory ([Host]) or on NVIDIA GPUs (package gpu/cuda).
// Results are the same bits on either, with any number of threads or devices.
// A Cache is a [checkpoint.Snapshotter] that can be saved in mid-pass.
//
// With an [Exchange], the caches of several workers divide each pass among them, and give the
// bits of one cache that is given their batches joined.
//
// This package owns the queue, the pass, the write-back and the snapshot. A back
// end only holds rows and trains them; gpu/internal/engine is its contract.
package gpu
