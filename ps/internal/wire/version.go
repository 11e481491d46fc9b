package wire

import (
	"cmp"
	"fmt"

	"google.golang.org/grpc/metadata"
)

const versionKey = "ckpt-version"

// A Version is the checkpoint that a replica has answered a pull from.
type Version struct {
	Number int64
	UUID   string
}

// Trailer goes with the reply.
func (v Version) Trailer() metadata.MD {
	return metadata.Pairs(versionKey, fmt.Sprint(v.Number, " ", v.UUID))
}

// VersionOf reads a reply's trailer.
func VersionOf(trailer metadata.MD) (v Version, _ error) {
	if _, err := fmt.Sscan(cmp.Or(trailer.Get(versionKey)...), &v.Number, &v.UUID); err != nil {
		return v, fmt.Errorf("the reply names no version, so it is not a replica's: %w", err)
	}
	return v, nil
}
