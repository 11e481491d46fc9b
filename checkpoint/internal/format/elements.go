package format

import (
	"encoding/json"
	"fmt"
)

// A list of a million "{}" is small as JSON and huge in memory. So each element of a
// manifest's lists is refused, before the next is decoded, if it is shorter than any
// that is ever written. That keeps memory within a small multiple of the input.
const shortestElement = len(`{"part":"p","rank":0,"kind":"","files":[]}`)

func decodeElement(data []byte, element any) error {
	if len(data) < shortestElement {
		return fmt.Errorf("incomplete entry %q", data)
	}
	return json.Unmarshal(data, element)
}

// UnmarshalJSON implements [json.Unmarshaler].
func (s *Share) UnmarshalJSON(data []byte) error {
	type fields Share
	return decodeElement(data, (*fields)(s))
}

// UnmarshalJSON implements [json.Unmarshaler].
func (f *File) UnmarshalJSON(data []byte) error {
	type fields File
	return decodeElement(data, (*fields)(f))
}

// UnmarshalJSON implements [json.Unmarshaler].
func (a *Ancestor) UnmarshalJSON(data []byte) error {
	type fields Ancestor
	return decodeElement(data, (*fields)(a))
}

// UnmarshalJSON implements [json.Unmarshaler].
func (o *Object) UnmarshalJSON(data []byte) error {
	type fields Object
	return decodeElement(data, (*fields)(o))
}

// UnmarshalJSON implements [json.Unmarshaler].
func (p *Piece) UnmarshalJSON(data []byte) error {
	_, err := fmt.Sscanf(string(data), `"%d %d %d"`, &p.Source, &p.Offset, &p.Length)
	return err
}

// UnmarshalJSON implements [json.Unmarshaler].
func (b *Block) UnmarshalJSON(data []byte) error {
	type fields Block
	return decodeElement(data, (*fields)(b))
}
