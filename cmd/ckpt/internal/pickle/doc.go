// Package pickle reads Python's pickles from untrusted files, and runs none of their code.
//
// It builds plain data and NumPy arrays itself. Any other call becomes an inert [Object],
// which the caller may interpret or refuse. Strings and array data stay in the file until
// they are asked for, and nothing is allocated on the word of a length field.
//
// No Go library fits. og-rek lacks the BUILD instruction, which every NumPy array uses.
// gopickle allocates whatever a length field asks for. Both hold all array data in memory.
package pickle
