package torchfile

import (
	"fmt"
	"io"
	"slices"
	"strings"
	"unicode/utf8"

	"github.com/ckpt/ckpt/cmd/ckpt/internal/infile"
	"github.com/ckpt/ckpt/cmd/ckpt/internal/pickle"
	"github.com/ckpt/ckpt/internal/shards"
)

// A dcpIndex is what the metadata files of a folder say.
type dcpIndex struct {
	items  []*dcpItem
	byName map[string]*dcpItem
}

// A metadataReader adds one file to an index.
type metadataReader struct {
	*pickle.Reader
	*dcpIndex
	// shapes has the shape of each piece, by pieceKey.
	shapes map[string][]int64
}

func pieceKey(name string, offset []int64) string { return fmt.Sprint(offset, name) }

func (x *dcpIndex) read(data io.ReaderAt, size int64) error {
	m := metadataReader{pickle.NewReader(infile.NewCursor(data, size), metadataLimits), x, map[string][]int64{}}
	root, err := m.LoadOnly()
	if err != nil {
		return err
	}
	fields := m.fields(root)
	var paths map[string]any
	if nested, isFlattened := fields["planner_data"].(*pickle.Dict); isFlattened {
		paths = m.fields(nested)
	}
	m.each(fields["state_dict_metadata"], func(key, description any) {
		name := m.text(key)
		m.addItem(name, description, paths[name])
	})
	m.each(fields["storage_data"], m.addPiece)
	return m.Err
}

func (m metadataReader) fields(value any) map[string]any { return fieldsOf(m.Reader, value) }

func (m metadataReader) text(value any) string {
	text := m.String(value)
	if !utf8.ValidString(text) {
		m.Failf("the name %.100q is not UTF-8", text)
	}
	return text
}

func (m metadataReader) each(value any, visit func(key, value any)) {
	dict := pickle.As[*pickle.Dict](m.Reader, value)
	for i := 0; m.Err == nil && i < len(dict.Items); i += 2 {
		visit(dict.Items[i], dict.Items[i+1])
	}
}

func (m metadataReader) addItem(name string, description, path any) {
	item := &dcpItem{name: name, path: []any{name}}
	if path != nil {
		item.path = m.path(itemsOf(m.Reader, path))
	}
	if object, _ := description.(*pickle.Object); object == nil || !strings.HasSuffix(string(object.Class), ".BytesStorageMetadata") {
		m.describeTensor(item, m.fields(description))
	}
	switch known := m.byName[name]; {
	case len(m.items) >= maxObjects:
		m.Failf("it holds more than the limit of %d objects", maxObjects)
	case known == nil:
		m.items, m.byName[name] = append(m.items, item), item
	case known.dtype != item.dtype || !slices.Equal(known.shape, item.shape):
		m.Failf("the ranks disagree on the type or shape of %.200s", name)
	}
}

func (m metadataReader) path(keys []any) (path []any) {
	if len(keys) == 0 || len(keys) > maxNesting {
		m.Failf("a path has %d keys; the limit is %d", len(keys), maxNesting)
		return nil
	}
	for _, key := range keys {
		if _, isPosition := key.(int64); !isPosition {
			key = m.text(key)
		}
		path = append(path, key)
	}
	return path
}

func (m metadataReader) describeTensor(item *dcpItem, fields map[string]any) {
	var typeName any
	if properties, ok := fields["properties"].(*pickle.Object); ok {
		if state, _ := properties.State.(pickle.Tuple); len(state) > 0 {
			typeName = state[0]
		} else {
			typeName = m.fields(properties)["dtype"] // before PyTorch 2.2
		}
	}
	if item.dtype, item.isTensor = dtypeNamed(typeName); !item.isTensor {
		m.Failf("the dtype of %.200s is %s, which is not known", item.name, pickle.Describe(typeName))
		return
	}
	item.shape = sizeOf(m.Reader, fields["size"])
	tensor, err := item.dtype.newTensor(item.shape)
	m.Fail(err)
	item.tensor = *tensor
	for _, chunk := range itemsOf(m.Reader, fields["chunks"]) {
		fields := m.fields(chunk)
		box := shards.Box{Offset: sizeOf(m.Reader, fields["offsets"]), Shape: sizeOf(m.Reader, fields["sizes"])}
		m.Spend(int64(len(item.name)))
		if m.Err != nil {
			return
		}
		// Ranks that an uneven cut leaves nothing may share an offset with one that has data.
		if !slices.Contains(box.Shape, 0) {
			m.shapes[pieceKey(item.name, box.Offset)] = box.Shape
		}
	}
}

func (m metadataReader) addPiece(index, place any) {
	key, fields := m.fields(index), m.fields(place)
	item := m.byName[m.String(key["fqn"])]
	if item == nil {
		return
	}
	p := &dcpPiece{
		item: item, fileName: m.String(fields["relative_path"]),
		offset: pickle.As[int64](m.Reader, fields["offset"]), length: pickle.As[int64](m.Reader, fields["length"]),
	}
	if item.isTensor {
		var hasData bool
		p.box.Offset = sizeOf(m.Reader, key["offset"])
		if p.box.Shape, hasData = m.shapes[pieceKey(item.name, p.box.Offset)]; !hasData {
			return
		}
	}
	if transforms := fields["transform_descriptors"]; transforms != nil {
		for _, transform := range itemsOf(m.Reader, transforms) {
			m.Spend(16)
			p.transforms = append(p.transforms, m.String(transform))
		}
	}
	item.pieces = append(item.pieces, p)
}
