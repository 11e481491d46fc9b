package hdfs

// This file deals with folders that store files in their own way: encryption zones
// and erasure coding.

import (
	"context"
	"crypto/aes"
	"crypto/cipher"
	"errors"
	"fmt"
	iofs "io/fs"
	"net"
	"net/http"
	"path"
	"strings"
	"time"

	gohdfs "github.com/colinmarc/hdfs/v2"

	"github.com/ckpt/ckpt/fs"
)

func statusOf(info iofs.FileInfo) *gohdfs.FileStatus { return info.Sys().(*gohdfs.FileStatus) }

// checkRoot refuses a root whose files would be erasure-coded. A folder that does
// not exist yet will inherit the policy of its parent.
func checkRoot(s *session, root string) error {
	info, err := s.client.Stat(root)
	switch {
	case errors.Is(err, fs.ErrNotExist) && root != "/":
		return checkRoot(s, path.Dir(root))
	case errors.Is(err, iofs.ErrPermission), remoteException(err) != nil:
		return nil // the first call says more
	case err != nil:
		return err
	}
	return checkReplicated(info)
}

// checkReplicated refuses erasure coding. The client would read stripes as if they
// were copies, and the wrong bytes would pass for damage.
func checkReplicated(info iofs.FileInfo) error {
	if policy := statusOf(info).GetEcPolicy(); policy.GetId() != 0 {
		return fmt.Errorf("erasure coding (%s): %w; use a folder made with \"hdfs ec -setPolicy -replicate -path FOLDER\"", policy.GetName(), errors.ErrUnsupported)
	}
	return nil
}

// newCipher returns what encrypts a new file, or nil outside an encryption zone.
func newCipher(file *gohdfs.FileWriter, info iofs.FileInfo) (cipher.Stream, error) {
	encryption := statusOf(info).GetFileEncryptionInfo()
	if encryption == nil {
		return nil, nil
	}
	key, err := keyOf(file)
	if err != nil {
		return nil, err
	}
	block, err := aes.NewCipher(key)
	if err != nil {
		return nil, err
	}
	if len(encryption.GetIv()) != aes.BlockSize {
		return nil, fmt.Errorf("an IV of %d bytes: %w", len(encryption.GetIv()), errors.ErrUnsupported)
	}
	return cipher.NewCTR(block, encryption.GetIv()), nil
}

// keyServerTransport makes requests that time out, and that end with the session.
// The client's own would wait for a silent key server for ever.
func (s *session) keyServerTransport() http.RoundTripper {
	settings := s.pool.settings
	dial := func(_ context.Context, network, address string) (net.Conn, error) {
		socket, err := settings.dial(s.ctx, network, address)
		if err != nil {
			return nil, err
		}
		ctx, cancel := context.WithTimeout(s.ctx, settings.timeout)
		context.AfterFunc(ctx, func() {
			cancel()
			_ = socket.SetDeadline(time.Now()) // fails only if the request is over
		})
		return socket, nil
	}
	return &http.Transport{DialContext: dial, Proxy: http.ProxyFromEnvironment, DisableKeepAlives: true}
}

// explainKeyError returns nil unless err says that the client cannot get a file's key,
// however often it asks. The client gives only text.
func explainKeyError(err error) error {
	switch text := err.Error(); {
	case strings.HasPrefix(text, "kms: unexpected key size"):
		return fmt.Errorf("the encryption zone's key is not of 128 bits: %w; use a zone whose key was made with \"hadoop key create -size 128\"", errors.ErrUnsupported)
	case strings.HasPrefix(text, "fail to get KMS address"):
		return fmt.Errorf("%s: %w; set hadoop.security.key.provider.path to a kms:// URI", text, errors.ErrUnsupported)
	case strings.HasPrefix(text, "kms: ") && strings.Contains(text, "not allowed to do"):
		return fmt.Errorf("%w: %s", iofs.ErrPermission, text)
	}
	return nil
}
