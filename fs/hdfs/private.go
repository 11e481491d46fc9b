package hdfs

// This file is the only one that reaches into the client library. We write blocks
// ourselves, because the library's writer cannot leave out a dead DataNode and makes
// three bytes of garbage for each that it writes. But its NameNode connection, its
// DataNode handshake and its keys, which we go on using, are not exported.

import (
	"crypto/cipher"
	"errors"
	"io"
	"net"
	"net/http"
	"reflect"
	"unsafe"

	gohdfs "github.com/colinmarc/hdfs/v2"
	"google.golang.org/protobuf/proto"
	"google.golang.org/protobuf/reflect/protoreflect"
	"google.golang.org/protobuf/reflect/protoregistry"
)

var errOtherClient = errors.New("this program is built with a version of colinmarc/hdfs that ckpt cannot drive; use the one in ckpt's go.mod")

// private returns an unexported field of the struct that owner points to.
func private[T any](owner any, name string) (value T, ok bool) {
	fields := reflect.Indirect(reflect.ValueOf(owner))
	if fields.Kind() != reflect.Struct || !fields.CanAddr() {
		return value, false
	}
	field := fields.FieldByName(name)
	if !field.IsValid() {
		return value, false
	}
	return reflect.TypeAssert[T](reflect.NewAt(field.Type(), field.Addr().UnsafePointer()).Elem())
}

// A namenodeConn makes calls to whichever NameNode is active.
type namenodeConn interface {
	Execute(method string, request, reply proto.Message) error
}

func namenodeOf(client *gohdfs.Client) (namenodeConn, error) {
	namenode, ok := private[namenodeConn](client, "namenode")
	if !ok {
		return nil, errOtherClient
	}
	return namenode, nil
}

// secureDial adds to dial whatever login and encryption the cluster asks of a
// connection to a DataNode.
func secureDial(client *gohdfs.Client, dial dialFunc, blockToken []byte) (dialFunc, error) {
	tokenType, err := protoregistry.GlobalTypes.FindMessageByName("hadoop.common.TokenProto")
	if err != nil {
		return nil, errOtherClient
	}
	token := tokenType.New().Interface()
	if err := proto.Unmarshal(blockToken, token); err != nil {
		return nil, err
	}
	return wrapDatanodeDial(client, dial, reflect.ValueOf(token).UnsafePointer())
}

//go:linkname wrapDatanodeDial github.com/colinmarc/hdfs/v2.(*Client).wrapDatanodeDial
func wrapDatanodeDial(client *gohdfs.Client, dial dialFunc, token unsafe.Pointer) (dialFunc, error)

// inPlaceWriter returns a writer to conn that may overwrite what it is given. A
// connection that encrypts with AES would otherwise allocate a copy of every write.
func inPlaceWriter(conn net.Conn) io.Writer {
	if encrypting, ok := private[cipher.StreamWriter](conn, "encStream"); ok {
		return inPlaceCipher(encrypting)
	}
	return conn
}

type inPlaceCipher cipher.StreamWriter

func (c inPlaceCipher) Write(p []byte) (int, error) {
	c.S.XORKeyStream(p, p)
	return c.W.Write(p)
}

// readNoFurther makes a reader that has looked up its blocks ask the DataNodes for nothing
// past end. It would ask for the rest of the block, much of which is sent before it hangs up.
func readNoFurther(file *gohdfs.FileReader, end int64) {
	blocks := new(gohdfs.FileStatus).GetLocations().GetBlocks() // for its type, which is internal
	for _, block := range privateLike(blocks, file, "blocks") {
		if start := block.GetOffset(); start < uint64(end) {
			block.B.NumBytes = new(min(block.B.GetNumBytes(), uint64(end)-start))
		}
	}
}

func privateLike[T any](_ T, owner any, name string) T {
	value, _ := private[T](owner, name)
	return value
}

// keyOf returns the key that the client fetched for a new file in an encryption zone.
func keyOf(file *gohdfs.FileWriter) ([]byte, error) {
	encryption, _ := private[any](file, "enc")
	key, ok := private[[]byte](encryption, "key")
	if !ok {
		return nil, errOtherClient
	}
	return key, nil
}

// setKeyServer makes the client reach key servers through transport, and use the one
// at uri if the NameNode names none. The client must have its server defaults.
func setKeyServer(client *gohdfs.Client, transport http.RoundTripper, uri string) error {
	web, hasWeb := private[*http.Client](client, "http")
	defaults, hasDefaults := private[proto.Message](client, "defaults")
	if !hasWeb || !hasDefaults {
		return errOtherClient
	}
	web.Transport = transport
	fields := defaults.ProtoReflect()
	if field := fields.Descriptor().Fields().ByName("keyProviderUri"); fields.Get(field).String() == "" {
		fields.Set(field, protoreflect.ValueOfString(uri))
	}
	return nil
}
