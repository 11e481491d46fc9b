package trainer

import (
	"context"

	"github.com/ckpt/ckpt/checkpoint"
	"github.com/ckpt/ckpt/health"
	"github.com/ckpt/ckpt/internal/finite"
	"github.com/ckpt/ckpt/internal/host/wire"
)

// SavedFolderPart is FolderPart, with what the trainer knows of the folder's health.
func SavedFolderPart(args *wire.SaveFolder) checkpoint.Part {
	part := FolderPart(string(args.Folder), false)
	part.State = examined{part.State, args.Findings, args.Exempt}
	return part
}

// examined is state that the trainer has looked at itself.
type examined struct {
	checkpoint.Snapshotter
	findings []health.Finding
	exempt   []string
}

func (e examined) Capture(ctx context.Context, req checkpoint.CaptureRequest) (*checkpoint.Snapshot, error) {
	snapshot, err := e.Snapshotter.Capture(ctx, req)
	if err != nil {
		return nil, err
	}
	snapshot.Findings = e.findings
	for i, file := range snapshot.Files {
		if file.Scan == nil {
			snapshot.Files[i].Scan = func() health.Scanner { return finite.File(file.Name, file.SizeHint, e.exempt...) }
		}
	}
	return snapshot, nil
}
