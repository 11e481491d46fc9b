package format

import (
	"bytes"
	"encoding/json"
	"errors"
	"fmt"

	"github.com/ckpt/ckpt/internal/incompatible"
)

// Tombstone takes the place of the manifest under a number that was sealed.
const Tombstone = `{"aborted":true}`

// A longer record is not indented, which would double its size.
const maxIndentedBytes = 1 << 20

// Every format version starts a manifest with this line, which covers the rest
// byte for byte. So damage can be told from a newer format.
func checksumLine(rest []byte) []byte {
	return fmt.Appendf(nil, "{\n  \"checksum\": \"%x\",", ChecksumOf(rest))
}

func encodeWithChecksum(record any) ([]byte, error) {
	body, err := json.Marshal(record)
	if err == nil && len(body) <= maxIndentedBytes {
		var indented bytes.Buffer
		err = json.Indent(&indented, body, "", "  ")
		body = indented.Bytes()
	}
	if err != nil {
		return nil, err
	}
	rest := append(body[1:], '\n')
	return append(checksumLine(rest), rest...), nil
}

func hasRightChecksum(data []byte) bool {
	lineLength := len(checksumLine(nil))
	return len(data) >= lineLength && bytes.Equal(data[:lineLength], checksumLine(data[lineLength:]))
}

// Encode refuses whatever Decode would, so nothing unloadable is committed.
func (m *Manifest) Encode() ([]byte, error) {
	data, err := encodeWithChecksum(m)
	if err != nil {
		return nil, fmt.Errorf("encode manifest: %w", err)
	}
	if err := errors.Join(footprintOf(data).check("it"), m.Validate()); err != nil {
		return nil, Unfit(fmt.Errorf("encode manifest: %w", err))
	}
	return data, nil
}

// Decode parses the manifest of checkpoint number. Its error matches ErrCorrupt or,
// for a newer format, ErrIncompatible.
func Decode(number int64, data []byte) (*Manifest, error) {
	name := ManifestPath(number)
	if err := footprintOf(data).check("it"); err != nil {
		return nil, Corruptf("%s: %v", name, err)
	}
	if !hasRightChecksum(data) {
		return nil, Corruptf("%s: checksum mismatch", name)
	}
	m, err := parse(number, data)
	if err == nil {
		return m, nil
	}
	var header struct{ Version int }
	switch {
	case json.Unmarshal(data, &header) != nil:
	case header.Version > NewestVersion:
		return nil, incompatible.Errorf("%s has format %d, and this program reads up to %d; upgrade it", name, header.Version, NewestVersion)
	case header.Version > Version: // its checksum is right, so a later program wrote it on purpose
		return nil, incompatible.Errorf("%s uses format %d in a way that this program does not know (%v); upgrade it", name, header.Version, err)
	}
	return nil, Corruptf("%s: %v", name, err)
}

func parse(number int64, data []byte) (*Manifest, error) {
	m := new(Manifest)
	if err := json.Unmarshal(data, m); err != nil {
		return nil, err
	}
	if err := m.Validate(); err != nil {
		return nil, err
	}
	if m.Number != number {
		return nil, fmt.Errorf("it belongs to checkpoint %d", m.Number)
	}
	return m, nil
}
