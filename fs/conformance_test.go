package fs_test

import (
	"context"
	"fmt"
	"log"
	"os"
	"path/filepath"
	"testing"

	"github.com/ckpt/ckpt/fs"
	"github.com/ckpt/ckpt/fs/fstest"
)

func TestLocal(t *testing.T) {
	fstest.TestFS(t, func(t *testing.T) fs.FS { return fs.Local(filepath.Join(t.TempDir(), "new")) })
}

func Example() {
	dir, err := os.MkdirTemp("", "example")
	if err != nil {
		log.Fatal(err)
	}
	defer os.RemoveAll(dir)

	ctx, disk := context.Background(), fs.Local(dir)
	if err := fs.WriteFile(ctx, disk, "notes/today.txt", []byte("loss is falling")); err != nil {
		log.Fatal(err)
	}
	fmt.Println(fs.ListNames(ctx, disk, "notes"))
	// Output: [] [today.txt] <nil>
}
