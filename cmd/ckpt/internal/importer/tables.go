package importer

import (
	"context"
	"fmt"
	"io"
	"maps"
	"slices"
	"strings"

	"github.com/ckpt/ckpt/cmd/ckpt/internal/weights"
)

// takeTables removes from p the tensors that an export made of tables, and rebuilds those.
func (p *tensorFiles) takeTables(ctx context.Context) (map[string]builtTable, error) {
	tables := map[string]builtTable{}
	descriptions := map[string]string{}
	for _, metadata := range p.metadata {
		for key, description := range metadata {
			if name, isTable := strings.CutPrefix(key, weights.TableKeyPrefix); isTable {
				descriptions[name] = description
				delete(metadata, key)
			}
		}
	}
	for _, name := range slices.Sorted(maps.Keys(descriptions)) {
		table, err := p.rebuildTable(ctx, name, descriptions[name])
		if err != nil {
			return nil, fmt.Errorf("table %s: %w", name, err)
		}
		tables[name] = table
	}
	return tables, nil
}

func (p *tensorFiles) rebuildTable(ctx context.Context, name, description string) (builtTable, error) {
	ctx, stop := context.WithCancel(ctx)
	defer stop()
	return rebuild([]byte(description), func(array string) (io.Reader, error) {
		// A file that was found in a subfolder gives its tensors a prefix.
		i := slices.IndexFunc(p.tensors, func(t inputTensor) bool { return strings.HasSuffix("/"+t.Name, "/"+name+"."+array) })
		if i < 0 {
			return nil, fmt.Errorf("the tensor %s.%s is missing", name, array)
		}
		t := p.tensors[i]
		p.tensors = slices.Delete(p.tensors, i, i+1)
		r, w := io.Pipe()
		context.AfterFunc(ctx, func() { r.CloseWithError(ctx.Err()) })
		go func() { w.CloseWithError(t.write(ctx, w)) }()
		return r, nil
	})
}
