package hdfs

import (
	"errors"
	"fmt"
	iofs "io/fs"
	"strings"
	"syscall"

	gohdfs "github.com/colinmarc/hdfs/v2"

	"github.com/ckpt/ckpt/fs"
)

var (
	errHungUp   = errors.New("the server closed the connection")
	errReplaced = errors.New("another client replaced the file")
)

const kerberosHint = "if it needs Kerberos, set HADOOP_CONF_DIR"

// A loginError is a failure to get Kerberos credentials.
type loginError struct{ error }

// explain turns an error of the client into one of package fs. What a NameNode
// refuses is final unless it says otherwise. Trouble on the way there, and with
// DataNodes, is transient.
func (s *session) explain(err error) error {
	if err == nil {
		return nil
	}
	if cause := s.interrupted(); cause != nil {
		return cause
	}
	if pathErr, ok := err.(*iofs.PathError); ok { //nolint:errorlint // only the outer layer repeats the path
		err = pathErr.Err
	}
	if remote := remoteException(err); remote != nil {
		return explainException(remote)
	}
	for _, final := range []error{fs.ErrNotExist, fs.ErrExist, fs.ErrInvalid, iofs.ErrPermission, syscall.ENOTDIR, syscall.EISDIR, errors.ErrUnsupported, errOtherClient} {
		if errors.Is(err, final) {
			return err
		}
	}
	if final := explainKeyError(err); final != nil {
		return final
	}
	s.spoil()
	if s.refusedLogin(err) {
		return fmt.Errorf("%w: %w (run kinit, or check the keytab)", iofs.ErrPermission, err)
	}
	// The client gives up on a block only after trying every copy.
	if err.Error() == "invalid checksum" && !s.networkFailed.Load() {
		return fmt.Errorf("every copy of a block fails its checksum: %w", syscall.EBADMSG)
	}
	// A NameNode that turns a connection away sends its reason under no call's number.
	if err.Error() == "unexpected sequence number" {
		return fmt.Errorf("%w: the NameNode refused the connection; %s", iofs.ErrPermission, kerberosHint)
	}
	return fs.Transient(err)
}

// refusedLogin tells bad credentials from an outage. The client and the Kerberos
// library flatten the cause into text.
func (s *session) refusedLogin(err error) bool {
	_, isLogin := errors.AsType[loginError](err)
	isLogin = isLogin || strings.Contains(err.Error(), "SASL handshake")
	outage := s.networkFailed.Load() ||
		strings.Contains(err.Error(), "Networking_Error") ||
		strings.Contains(err.Error(), "StandbyException") ||
		strings.Contains(err.Error(), "RetriableException")
	return isLogin && !outage
}

// explainException keeps the server's message, less its stack trace.
func explainException(remote gohdfs.Error) error {
	class, message := describe(remote)
	err := fmt.Errorf("%s: %s", class, message)
	switch class {
	case "FileNotFoundException":
		return fmt.Errorf("%w: %w", fs.ErrNotExist, err)
	case "AccessControlException", "AuthorizationException":
		return fmt.Errorf("%w: %w", iofs.ErrPermission, err)
	case "ParentNotDirectoryException":
		return fmt.Errorf("%w: %w", syscall.ENOTDIR, err)
	case "NSQuotaExceededException", "DSQuotaExceededException", "QuotaByStorageTypeExceededException", "QuotaExceededException":
		return fmt.Errorf("%w: %w", syscall.EDQUOT, err)
	case "StandbyException", "RetriableException", "SafeModeException",
		"NotReplicatedYetException", "RecoveryInProgressException":
		return fs.Transient(err)
	}
	// Finding no DataNode for a block has no class of its own.
	if class == "IOException" && remote.Method() == "addBlock" {
		return fs.Transient(err)
	}
	return err
}

// isOccupied reports whether a rename met a folder that holds something, which
// has no class of its own either.
func isOccupied(err error) bool {
	remote := remoteException(err)
	if remote == nil {
		return false
	}
	_, message := describe(remote)
	return strings.HasPrefix(strings.ToLower(message), "rename destination directory is not empty")
}

// remoteException returns the Java exception in err, or nil.
func remoteException(err error) gohdfs.Error {
	var remote gohdfs.Error
	errors.As(err, &remote)
	return remote
}

// exceptionClass returns the short name of the Java exception in err, or "".
func exceptionClass(err error) (class string) {
	if remote := remoteException(err); remote != nil {
		class, _ = describe(remote)
	}
	return class
}

func describe(remote gohdfs.Error) (class, message string) {
	message, _, _ = strings.Cut(remote.Message(), "\n\tat ")
	class = remote.Exception()
	return class[strings.LastIndex(class, ".")+1:], strings.Join(strings.Fields(message), " ")
}
