//go:build ckpt_remote

package main

import "github.com/ckpt/ckpt/fs/fsurl"

// openStore takes a path, or the URL of any store.
var openStore = fsurl.Open
